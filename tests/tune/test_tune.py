"""The search, and `tilebook tune` and `tilebook bench` in sim."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import pytest

pytest.importorskip("pypto")

from tilebook.tiling import choice, store
from tilebook.tiling.space import Space
from tilebook.tune import search


@dataclasses.dataclass(frozen=True)
class Point:
    a: int
    b: int


def searched(space, cost, seconds=60.0):
    declared = choice.tunable(lambda size: space)
    found = search.Search(choice.Request(declared, (1,), space.rule, "rule"), lambda point, memory: cost(point))
    found.run(seconds, 2, lambda point: None)
    return found


def test_the_search_climbs_within_what_fits_and_survives_crashes():
    def cost(point):
        if point.a == 2:
            os.abort()
        return abs(point.a - 8) + abs(point.b - 16)

    sizes = (1, 2, 4, 8, 16)
    found = searched(Space(Point(1, 1), vary={"a": sizes, "b": sizes}, fits=lambda p: p.a * p.b <= 128), cost)
    assert found.ranking()[0] == Point(8, 16)
    assert Point(16, 16) in found.dropped and not found.dropped & (set(found.costs) | set(found.failures))
    assert "crashed" in found.failures[Point(2, 1)]


def test_the_budget_ends_the_search_and_keeps_what_was_found():
    found = searched(Space(Point(1, 1), [Point(2, 1)]), lambda point: point.a == 1 or time.sleep(600), seconds=4)
    assert found.ranking() == [Point(1, 1)]


def test_a_copied_sample_is_tuned_and_later_calls_use_the_winner(command, own_sample):
    space = "Space(Tiling(1, 512, 1, 512, 1), [Tiling(200, 512, 200, 512, 1), Tiling(8, 512, 8, 512, 1)])"
    folder = own_sample("mine", space=space)
    status, (tuned,), text = command("tune", folder, "--shape", "200x512", "--dtype", "fp32", "--json", "-")
    assert status == 0 and tuned["passed"] and tuned["tiling"]["rows"] == 8 and tuned["cycles"] < tuned["rule_cost"]
    assert (tuned["ranked"], tuned["failed"]) == (2, 1) and "best so far" in text

    status, (row,), _ = command("bench", folder, "--shape", "200x512", "--json", "-")
    assert (status, row["cycles"], row["tilings"][0]["from"]) == (0, tuned["cycles"], "modelled")


def test_a_fast_but_wrong_tiling_is_not_kept(command, own_sample):
    space = "Space(Tiling(1, 64, 1, 64, 1), [Tiling(1, 64, 1, 64, 50)])"
    folder = own_sample("mine", space=space, step="tiling.rows * tiling.merge")
    status, _, text = command("tune", folder, "--shape", "100x64")
    assert status == 0 and "fails the precision check" in text
    assert [entry["tiling"]["merge"] for entry in store.read()] == [1]


def test_ctrl_c_keeps_the_best_so_far():
    tune = [sys.executable, "-m", "tilebook", "tune", "softmax", "--shape", "600x2048", "--budget", "600"]
    with subprocess.Popen(
        tune,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell would have it ignored
    ) as process:
        next(line for line in process.stdout if "best so far" in line)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does, to the workers too
        assert "Interrupted" in process.stdout.read()
    assert process.returncode == 0 and len(store.read()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "softmax"], "Add --shape"),
        (["tune", "softmax", "--shape", "0x4"], "asks for no tiling"),
        (["tune", "softmax", "--shape", "4x4", "--budget", "-1"], "above 0"),
        (["bench", "softmax", "--shape", "0x4"], "nothing to time"),
        (["bench", "softmax", "--timeline", "t.png"], "one case"),
        (["bench", "softmax", "--bandwidth", "nan"], "above 0"),
    ],
)
def test_bad_usage(command, arguments, message):
    status, _, text = command(*arguments)
    assert status == 2 and message in text


def test_bench_reports_the_model_and_draws_it(command, tmp_path):
    picture, trace, plot = (tmp_path / name for name in ("t.png", "t.json", "p.png"))
    flags = "--timeline", picture, "--trace", trace, "--plot", plot, "--bandwidth", "100", "--json", "-"
    status, (row,), text = command("bench", "softmax", "--shape", "1024x256", "--dtype", "fp32", *flags)

    assert status == 0 and row["passed"] and (row["basis"], row["mode"], row["bound_by"]) == ("modelled", "sim", "load")
    assert (row["bytes"], row["time_us"]) == (2 * 1024 * 256 * 4, row["cycles"] / 1800)
    assert row["speedup"] == pytest.approx(row["example_cycles"] / row["cycles"]) and row["speedup"] > 10
    assert row["limit_us"] == pytest.approx(20.97152) and row["below_memory_floor"]
    assert "Below the memory floor" in text and "assume 100 GB/s" in text
    assert picture.read_bytes()[:4] == plot.read_bytes()[:4] == b"\x89PNG"
    assert any("COPY_IN" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])


def test_bench_times_no_wrong_kernel(command, own_sample):
    folder = own_sample("wrong", powers="pypto.abs(block)")
    status, (row,), _ = command("bench", folder, "--shape", "64x64", "--json", "-")
    assert status == 1 and not row["passed"] and "cycles" not in row
