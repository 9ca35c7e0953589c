import pytest
import torch

from tilebook.errors import SetupError


@pytest.fixture
def bench(cuda):
    from tilebook.bench import cuda as bench

    return bench


@pytest.mark.parametrize(
    ("traffic", "written", "flops", "expected"),
    [(800, 800, 400, {"fill": 200}), (800, 400, 1600, {"copy": 400}), (800, 8, 80_000, {"copy": 400, "matmul": 800})],
)
def test_the_limits_that_apply(bench, monkeypatch, traffic, written, flops, expected):
    for name, rate in ("copy_rate", 2), ("fill_rate", 4), ("matmul_rate", 100):
        monkeypatch.setattr(bench, name, lambda *_, rate=rate: rate)
    assert bench.time_at_limits(traffic, written, flops, torch.bfloat16, torch.device("cpu")) == expected


def test_the_interpreter_is_not_timed(cuda, bench, monkeypatch):
    monkeypatch.setattr(bench, "INTERPRETED", True)
    with pytest.raises(SetupError, match="nothing about speed"):
        bench.measure(cuda.operator("silu"), (torch.ones(3),))


def test_a_measurement_has_both_peers_and_a_limit(gpu, bench):
    measured = bench.measure(gpu.operator("silu"), (gpu.randn(64, 64),))
    assert set(measured.peers_us) == {"eager", "compile"}
    assert measured.limit == "copy"
    assert measured.limit_us == pytest.approx(2 * 64 * 64 * 4 / measured.details["copy_gbps"] / 1e3)


def test_both_passes_are_timed_together(gpu, bench):
    others = {"other": lambda x: x * x.sigmoid()}
    measured = bench.measure(gpu.operator("silu"), (gpu.randn(64, 64),), backward=True, others=others)
    assert set(measured.peers_us) == {"eager", "compile", "other"}
    assert measured.details["bytes"] == 5 * 64 * 64 * 4
