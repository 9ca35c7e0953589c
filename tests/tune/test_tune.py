"""`tilebook tune` in sim."""

import os
import signal

import pytest

pytest.importorskip("pypto")

from cache_sample import write_cache
from tilebook.tiling import store
from tilebook.tune import tuner


def test_the_best_estimate_is_kept_for_its_chip_alone(command, own_sample, monkeypatch):
    monkeypatch.setenv("TILEBOOK_CHIP", "910B1")  # so that what --chip sets is undone
    space = "Space(Tiling(1, 512, 1, 512, 1), [Tiling(200, 512, 200, 512, 1), Tiling(8, 512, 8, 512, 1)])"
    case = own_sample("mine", space=space), "--shape", "200x512", "--dtype", "fp32", "--json", "-", "--chip"
    status, (tuned,), text = command("tune", *case, "910B3")
    assert status == 0 and tuned["passed"] and tuned["tiling"]["rows"] == 8
    assert tuned["estimate_us"] < tuned["rule_us"] and tuned["cycles"] < tuned["rule_cost"]
    assert (tuned["ranked"], tuned["failed"]) == (2, 1) and "best so far" in text
    assert [(entry["chip"], entry["estimate_us"]) for entry in store.read()] == [("A2A3-40", tuned["estimate_us"])]

    _, (row,), _ = command("bench", *case, "910B3")
    assert (row["estimate_us"], row["tilings"][0]["from"]) == (tuned["estimate_us"], "modelled")
    _, (row,), _ = command("bench", *case, "910B2")
    assert row["tilings"][0]["from"] == "rule"


def test_a_form_of_an_operator_that_writes_in_place_and_has_two_dynamic_sizes(command, tmp_path):
    status, (row,), _ = command("tune", write_cache(tmp_path / "add"), "--shape", "24x64", "--set=pages=5", "--json=-")
    assert status == 0 and row["passed"] and row["ranked"] == 2
    assert [entry["bucket"] for entry in store.read()] == ["32x128x64"]  # 24 rows into 5 * 24


def test_a_fast_but_wrong_tiling_is_not_kept(command, own_sample):
    space = "Space(Tiling(1, 64, 1, 64, 1), [Tiling(50, 64, 50, 64, 2)])"
    folder = own_sample("mine", space=space, powers="pypto.exp(block * float(tiling.merge))")
    status, _, text = command("tune", folder, "--shape", "100x64")
    assert status == 0 and "fails the precision check" in text
    assert [entry["tiling"]["merge"] for entry in store.read()] == [1]


def test_ctrl_c_keeps_the_best_so_far(command, own_sample, monkeypatch):
    monkeypatch.setattr(tuner, "_show_result", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell would have it ignored
    try:
        status, (row,), text = command("tune", own_sample("mine"), "--shape", "64x64", "--jobs", "1", "--json", "-")
    finally:
        signal.signal(signal.SIGINT, before)
    assert status == 0 and row["interrupted"] and row["ranked"] == 1 and "Interrupted" in text
    assert len(store.read()) == 1


def test_ctrl_c_before_the_first_result_is_an_interruption(command, own_sample, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner.Search, "_start", interrupt)
    status, _, text = command("tune", own_sample("mine"), "--shape", "64x64")
    assert status == 130 and "interrupted" in text and "--budget" not in text and not store.read()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Add --shape"),
        (["--shape", "0x4"], "asks for no tiling"),
        (["--shape", "4x4", "--budget", "-1"], "above 0"),
        (["--shape", "4x4", "--set", "axis=0"], "no such argument"),
        (["--shape", "4x4", "--backward"], "no backward kernel"),
    ],
)
def test_bad_usage(command, own_sample, flags, message):
    status, _, text = command("tune", own_sample("mine"), *flags)
    assert status == 2 and message in text and not store.read()
