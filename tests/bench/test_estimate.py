"""The estimate, and the bytes that it is made from."""

import pytest
import torch

pytest.importorskip("pypto")

from tilebook.bench.ascend import roofline
from tilebook.bench.measurement import Work
from tilebook.contract import catalog
from tilebook.runtime.copies import CopyCounter
from tilebook.runtime.estimate import estimate
from tilebook.tiling import chip


@pytest.fixture
def estimated(own_sample):
    return lambda x, **parts: estimate(catalog.select(str(own_sample("mine", **parts)))[0], (x,))


def test_a_tail_counts_at_its_valid_shape_and_a_hidden_copy_counts_too(estimated):
    x = torch.randn(100, 33).t()
    found = estimated(x, space="Space(Tiling(32, width, 32, 112, 1))")
    assert (found.traffic_bytes, found.copied_bytes) == (4 * x.nbytes, 2 * x.nbytes)
    last_span = max(end for *_, end in found.modelled.spans)
    assert found.microseconds == pytest.approx(last_span / 1800 + 2 * x.nbytes / 1.6e6)
    assert found.bound_by == "idle cores"


def test_a_view_that_is_loaded_again_counts_again(estimated):
    x = torch.randn(32, 64)
    again = "pypto.exp(block + pypto.view(x, [tiling.rows, width], [0, 0]))"
    assert estimated(x, space="Space(Tiling(8, width, 8, 64, 1))", powers=again).traffic_bytes == 3 * x.nbytes


def test_spills_are_counted_and_add_to_the_traffic(estimated):
    x = torch.randn(7, 2048)  # 56 KB, of which four are live at once
    live = "block + 1.0; b = powers * block; c = b * powers; powers = (c * b + c + b + powers) * block"
    found = estimated(x, space="Space(Tiling(7, width, 7, width, 1))", powers=live)
    assert found.modelled.launches[0].spills > 0 and found.traffic_bytes > 2 * x.nbytes


@pytest.mark.parametrize(("name", "width", "options"), [("softmax", 77, ()), ("moe_gate", 77, (5,))])
def test_many_short_rows_do_not_spill(name, width, options):
    (operator,) = catalog.select(name)
    found = estimate(operator, operator.bind(torch.randn(30_000, width).half(), *options))
    assert [launch.spills for launch in found.modelled.launches] == [0]


@pytest.mark.parametrize(("dtype", "cycles"), [(torch.bfloat16, 1000), (torch.int8, 500)])
def test_the_cubes_limit_follows_the_operands(dtype, cycles):
    work = Work(None, (torch.empty(0, dtype=dtype),), least_bytes=1, flops=1000 * 20 * 2 * 16**3)
    assert roofline(work, True, 1600, chip.named("910B3")) == ("cube", pytest.approx(cycles / 1800))


def test_the_model_follows_the_chip_within_one_process(own_sample):
    (operator,) = catalog.select(str(own_sample("mine", space="Space(Tiling(1, width, 1, 64, 1))")))
    for name, cores in ("910B3", 40), ("910B1", 48):
        with chip.using(chip.named(name)):
            spans = estimate(operator, (torch.randn(96, 64),)).modelled.spans
        assert len({core for core, *_ in spans}) == cores


@pytest.mark.parametrize(
    ("work", "elements"),
    [
        (lambda x: x.t()[1:].unsqueeze(0).new_empty(100), 0),
        (lambda x: x.contiguous().view(-1), 0),
        (lambda x: x.t().reshape(-1), 2 * 24),
        (lambda x: x[:1].expand(4, 6).contiguous(), 6 + 24),
        (lambda x: x[:2].copy_(x[2:]), 2 * 12),
        (lambda x: torch.zeros_like(x), 24),
        (lambda x: x.sum(0), 24 + 6),
        (lambda x: torch.add(x[0], x[1], out=x[2]), 3 * 6),
        (lambda x: x.index_select(0, torch.zeros(1, dtype=torch.int32)), 1 + 1 + 2 * 6),
    ],
)
def test_what_pytorch_moves(work, elements):
    x = torch.ones(4, 6)
    with CopyCounter() as counter:
        work(x)
    assert counter.bytes == 4 * elements
