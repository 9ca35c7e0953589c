"""`tilebook bench` in sim."""

import json
import types

import pytest
import torch

pytest.importorskip("pypto")

from cache_sample import write_cache
from scaled_sample import write_scaled
from tilebook.bench.ascend import allocated_by
from tilebook.bench.measurement import Work
from tilebook.contract import catalog


def test_bench_reports_the_model_and_draws_it(command, own_sample, tmp_path):
    folder = own_sample("mine", space="spread_rows(rows, width, 16384, example=Tiling(4, width, 4, 64, 1))")
    picture, trace, plot = (tmp_path / name for name in ("t.png", "t.json", "p.png"))
    flags = "--timeline", picture, "--trace", trace, "--plot", plot, "--bandwidth", "10", "--json", "-"
    status, (row,), text = command("bench", folder, "--shape", "500x128", "--dtype", "fp32", *flags)

    assert status == 0 and row["passed"] and (row["basis"], row["mode"], row["bound_by"]) == ("modelled", "sim", "load")
    assert (row["bytes"], row["time_us"]) == (2 * 500 * 128 * 4, row["cycles"] / 1800)
    assert (row["traffic_ratio"], row["spills"], row["estimate_bound_by"]) == (1, 0, "memory")
    assert row["estimate_us"] == row["limit_us"] == pytest.approx(51.2) and row["below_memory_floor"]
    assert row["cores_us"] < row["memory_us"] == row["estimate_us"] and (row["batches"], row["idle"]) == (1, None)
    assert 0 < row["buffer_bytes"] <= 192 * 1024 and "cann_us" not in row
    assert row["speedup"] == pytest.approx(row["example_cycles"] / row["cycles"]) and row["speedup"] > 1
    assert "estimate µs" in text and "10 GB/s" in text and "about 40 µs" in text
    assert picture.read_bytes()[:4] == plot.read_bytes()[:4] == b"\x89PNG"
    assert any("COPY_IN" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])


def test_a_write_into_part_of_a_cache_beside_canns_time(command, tmp_path):
    folder = write_cache(tmp_path / "add")
    status, (row,), text = command("bench", folder, "--case", "matrix", "--json", "-")
    assert (status, row["bytes"], row["traffic_ratio"]) == (0, 2 * 24 * 64 * 4, 1)
    assert (row["estimate_bound_by"], row["cann_us"]) == ("idle cores", 12.5) and "cann-bench" in text

    _, (row,), text = command("bench", folder, "--dtype", "fp16", "--json", "-")
    assert "cann_us" not in row and "CANN" not in text


def test_the_backward_kernels_and_their_launchs_own_work(command, tmp_path):
    status, (row,), _ = command("bench", write_scaled(tmp_path / "scaled"), "--backward", "--json", "-")
    matrix = 8 * 32 * 4
    assert (status, row["op"], row["launches"]) == (0, "scaled_backward", 2)
    assert (row["bytes"], row["copied_bytes"], row["traffic_bytes"]) == (6 * matrix, 5 * matrix, 11 * matrix)
    assert [launch["workspace_bytes"] for launch in row["per_launch"]] == [0, 0]
    assert row["workspace_bytes"] == 2 * matrix  # 2 * x * w


def test_a_backward_that_has_kept_tensors_and_a_fast_path(command):
    status, (row,), text = command("bench", "attention", "--shape", "1x16x1x32", "--backward", "--json", "-")
    assert (status, row["op"]) == (0, "attention_backward") and row["estimate_us"] > 0, text


def test_a_fused_kernels_workspace_stages_and_idle_cores(command):
    _, (row,), text = command("bench", "ffn", "--shape", "16x128x256", "--json", "-")
    assert row["workspace_bytes"] >= max(launch["workspace_bytes"] for launch in row["per_launch"]) >= 16 * 256 * 2
    assert "workspace MB" in text
    (launch,) = row["per_launch"]
    assert {stage["cores"] for stage in launch["stages"]} == {"cube", "vector"}
    assert all(stage["name"] in text for stage in launch["stages"])
    assert sum(stage["tasks"] for stage in launch["stages"]) == launch["tasks"] == row["tasks"]
    assert row["idle"]["cause"] == "a chain of waits" and row["idle"]["advice"] in text


def test_on_a_chip_the_workspace_is_the_allocators_peak_over_what_it_held_before(own_sample):
    (operator,) = catalog.select(str(own_sample("mine")))
    work, peak = Work(operator, (torch.randn(4, 64),), 1, 1), [9000]
    allocator = types.SimpleNamespace(
        memory_allocated=lambda: 1000,
        reset_peak_memory_stats=lambda: peak.append(1500),
        max_memory_allocated=lambda: peak[-1],
    )
    assert (allocated_by(work, "emu", allocator), allocated_by(work, "emu", object())) == (500, None)


def test_bench_times_no_wrong_kernel(command, own_sample):
    folder = own_sample("wrong", powers="pypto.abs(block)")
    status, (row,), _ = command("bench", folder, "--shape", "64x64", "--json", "-")
    assert status == 1 and not row["passed"] and "cycles" not in row


def test_a_kernel_that_does_not_compile_is_a_failed_row(command, own_sample):
    folder = own_sample("huge", space="Space(Tiling(200, 512, 200, 512, 1))")
    status, (row,), _ = command("bench", folder, "--shape", "200x512", "--json", "-")
    assert status == 1 and not row["passed"] and "estimate_us" not in row


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "0x4"], "nothing to time"),
        (["--case", "matrix", "--case", "rank_3", "--timeline", "t.png"], "one case"),
        (["--case", "matrix", "--case", "tall"], "No case is named 'tall' in sim mode. The cases: matrix, rank_3."),
        (["--case", "matrix", "--shape", "4x4"], "not both"),
        (["--bandwidth", "nan"], "above 0"),
    ],
)
def test_bad_usage(command, own_sample, flags, message):
    status, _, text = command("bench", own_sample("mine"), *flags)
    assert status == 2 and message in text
