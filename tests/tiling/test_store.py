"""The file of tuned tilings, and how calls use it."""

import dataclasses
import json
import linecache
import multiprocessing
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import files
from tilebook.contract import catalog
from tilebook.errors import SetupError
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip, choice, store
from tilebook.tiling.space import spread_flat, spread_rows

TUNED = {"rows": 12, "columns": 64, "tile_rows": 6, "tile_columns": 64, "merge": 2}


@pytest.fixture(autouse=True)
def mine(own_sample):
    global MINE
    (MINE,) = catalog.operators(own_sample("mine"))


def request(operator=None, rows=100, width=64, dtype=torch.float32):
    with choice.observed() as requests:
        kernel_calls(operator or MINE, (torch.empty(rows, width, dtype=dtype),))
    return requests[0]


def entry(operator=None, **changes):
    asked = request(operator)
    key = asked.tunable.key((operator or MINE).name, asked.problem)
    return key | {"chip": "A2A3", "basis": "modelled", "source": asked.tunable.source, "tiling": TUNED} | changes


def test_a_stored_tiling_serves_its_bucket_and_no_other():
    store.save(entry())
    for rows in 65, 100, 128:
        assert (request(rows=rows).origin, dataclasses.asdict(request(rows=rows).tiling)) == ("modelled", TUNED)
    for other in {"rows": 64}, {"rows": 129}, {"width": 80}, {"dtype": torch.float16}:
        assert request(**other).origin == "rule"


def test_a_measured_tiling_outranks_a_modelled_one_on_its_own_chip_only():
    store.save(entry(basis="measured", chip="Ascend910B2", tiling=TUNED | {"merge": 1}))
    store.save(entry())
    assert request().origin == "modelled"
    with chip.using(chip.Chip(24, 48, "Ascend910B2")):
        assert (request().origin, request().tiling.merge) == ("measured", 1)


def test_a_modelled_tiling_serves_only_chips_with_as_many_cores():
    store.save(entry())
    with chip.using(chip.named("910b3")):
        assert request().origin == "rule"
        store.save(entry(chip="A2A3-40"))
        assert request().origin == "modelled"


def test_a_launch_reads_no_file(tilings_file):
    store.save(entry())
    assert request().origin == "modelled"
    tilings_file.unlink()
    assert request().origin == "modelled"


def test_an_edit_to_the_kernel_makes_its_tilings_stale_but_one_to_a_comment_does_not(own_sample):
    (commented,) = catalog.operators(own_sample("commented", before="pass  # a remark\n\n    # and another"))
    (edited,) = catalog.operators(own_sample("edited", powers="pypto.exp(block)"))
    store.save(entry(commented, source=entry()["source"]))
    store.save(entry(edited, source=entry()["source"]))
    assert request(commented).origin == "modelled"
    with pytest.warns(store.TilingWarning, match="stale"):
        assert request(edited).origin == "rule"


def test_a_rule_may_be_typed_into_a_notebook_or_at_the_prompt(monkeypatch):
    def fingerprint(elements, file):
        text = f"@choice.tunable\ndef rule(rows):\n    return spread_rows(rows, 64, {elements})\n"
        if "ipykernel" in file:  # as IPython keeps a cell
            monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(True), file))
        exec(compile(text, file, "exec"), names := {"choice": choice, "spread_rows": spread_rows})
        assert names["rule"](100).columns == 64
        return names["rule"].source

    for file in "/tmp/ipykernel_1/2.py", "<stdin>":
        assert fingerprint(4096, file) == fingerprint(4096, file) != fingerprint(2048, file)


@pytest.mark.filterwarnings("error")
def test_tuning_one_version_of_a_kernel_loses_nothing_of_another():
    store.save(entry())
    store.save(entry(source="0", tiling=TUNED | {"merge": 1}))
    assert len(store.read()) == 2 and request().tiling.merge == 2


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 0},
        {"rows": "12"},
        {"merge": 2.5},
        {"tile_rows": 9999},
        {"tile_rows": 256},
        {"tile_columns": 13},
        {"new": 1},
        {"columns": 10**12},
        {"columns": 1},
        {"rows": 10**9},
    ],
)
def test_a_tiling_edited_past_what_the_kernel_takes_is_passed_over(change):
    store.save(entry(tiling=TUNED | change))
    with pytest.warns(store.TilingWarning, match="not one that the kernel takes"):
        assert request().origin == "rule"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works(tilings_file, encoding):
    store.save(entry())
    tilings_file.write_bytes(tilings_file.read_text().replace("\n", "\r\n").encode(encoding))
    assert request().origin == "modelled"
    store.save(entry(bucket="other"))
    assert len(store.read()) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 1, "entries": [', "is damaged: it is not JSON"),
        (b"\x80\x81\x82", "is damaged: it is not JSON"),
        (b"[]", 'no "format"'),
        (b'{"format": 1}', 'no "entries"'),
        (b'{"format": 1, "entries": [{"operator": 7}]}', 'entry 1 has no text for "operator"'),
        (b'{"format": 2, "other": []}', "from a newer tilebook"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_never_overwritten(tilings_file, command, content, message):
    new = entry()
    tilings_file.write_bytes(content)
    store._read_once.cache_clear()  # as in a new process
    with pytest.raises(SetupError, match=message):
        store.save(new)
    status, _, text = command("tune", "softmax", "--shape", "64x64")
    assert status == 2 and message in text and "Tuning" not in text
    with pytest.warns(store.TilingWarning, match=message):
        assert request().origin == "rule"
    assert tilings_file.read_bytes() == content


def test_a_format_1_file_opens_whole_and_keeps_what_we_do_not_know(tilings_file):
    shutil.copy(Path(__file__).with_name("format-1.json"), tilings_file)
    before = json.loads(tilings_file.read_text())
    assert store.read() == before["entries"] != []
    store.save(entry())
    after = json.loads(tilings_file.read_text())
    assert after["note"] == before["note"] and all(old in after["entries"] for old in before["entries"])


def test_a_failed_write_leaves_the_old_file(tilings_file, monkeypatch):
    store.save(entry())
    before = tilings_file.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(SetupError, match="No space left"):
        store.save(entry(bucket="other"))
    assert tilings_file.read_bytes() == before


def test_writers_at_once_lose_nothing():
    template = entry()

    def write(writer):
        for number in range(10):
            store.save(template | {"bucket": f"{writer}x{number}"})

    writers = [multiprocessing.get_context("fork").Process(target=write, args=[n]) for n in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(store.read()) == 40


@given(st.integers(1, 10**7), st.integers(1, 300_000), st.integers(1024, 18_000))
def test_every_tiling_that_a_space_offers_fits_the_buffer(rows, width, elements):
    for space in spread_rows(rows, width, elements), spread_flat(rows * 37, elements):
        for tiling in space.rule, space.small, *space.others:
            assert space.fits(tiling)
            assert 0 < tiling.tile_rows * tiling.tile_columns <= elements and tiling.tile_columns % 16 == 0
            assert tiling.tile_rows <= min(tiling.rows, chip.REDUCE_TILE_ROWS)
