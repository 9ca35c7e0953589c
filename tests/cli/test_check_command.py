"""A sample's script and `tilebook check`, as a user runs them."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from scaled_sample import write_scaled
from tilebook.cli import sample
from tilebook.contract import catalog

pytest.importorskip("pypto")
SOFTMAX = catalog.shipped_folder() / "softmax" / "softmax.py"


def test_a_copy_runs_under_any_name_and_leaves_nothing_behind(tmp_path):
    folder = shutil.copytree(SOFTMAX.parent, tmp_path / "my [bold]op's copy")
    before = set(folder.iterdir())
    done = subprocess.run(
        [sys.executable, "-B", "softmax.py", "--shape", "37,50", "--dtype", "BF16", "--json", "-"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    (row,) = json.loads(done.stdout)
    wanted = {"op": folder.name, "shape": [37, 50], "dtype": "bf16", "mode": "sim", "passed": True}
    assert done.returncode == 0 and wanted.items() <= row.items() and row["cycles"] > 0
    assert done.stderr.endswith(f"PASS {folder.name}: 1 of 1 cases in sim mode; 1 ran as device code\n")
    assert "(modelled)" in done.stderr
    assert set(folder.iterdir()) == before


def test_a_sample_finds_its_other_files_under_a_profiler(host, tmp_path):
    done = host.python("-m", "cProfile", write_scaled(tmp_path / "scaled") / "scaled.py", "matrix", "--run_mode", "emu")
    assert "PASS scaled: 1 of 1 cases" in done.stdout, done.text
    assert "(launch)" in done.stdout


def test_a_large_shape_runs_as_device_code(capfd):
    assert sample.main(str(SOFTMAX), ["--shape", "1100x2048", "--json", "-"]) == 0
    assert all(row["device_code"] for row in json.loads(capfd.readouterr().out))


def test_cases_are_listed_and_chosen_by_name(capfd):
    assert sample.main(str(SOFTMAX), ["--list"]) == 0
    assert "masked_chunks" in capfd.readouterr().out
    assert sample.main(str(SOFTMAX), ["scalar", "--run-mode", "emu", "width_1", "--dtype", "half", "--json", "-"]) == 0
    rows = json.loads(capfd.readouterr().out)
    assert [(row["case"], row["dtype"]) for row in rows] == [("width_1", "fp16"), ("scalar", "fp16")]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("softmax", ["nonesuch"], "No case is named 'nonesuch'"),
        ("softmax", ["--dtype", "fp7"], "is not a dtype"),
        ("softmax", ["--dtype", "int32"], "No case runs in int32"),
        ("softmax", ["--shape", "4x4", "--dtype", "int32"], "expected a dtype among"),
        ("softmax", ["--shape", "4by4"], "is not a shape"),
        ("softmax", ["--shape", "99999999x99999999"], "Cannot make inputs"),
        ("softmax", ["masked", "--shape", "4x4"], "not both"),
        ("ffn", ["--shape", "4x4"], "TOKENSxHIDDENxINNER"),
        ("prelu", ["--shape", "4x4", "--dtype", "e4m3fn"], "use a CUDA GPU"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(name, flags, message, capfd):
    assert sample.main(str(catalog.shipped_folder() / name / f"{name}.py"), [*flags, "--run_mode", "emu"]) == 2
    assert message in capfd.readouterr().err


def test_a_bad_name_or_output_file_is_refused_before_anything_runs(command):
    status, _, text = command("check", "sofmax", "--run_mode", "emu")
    assert status == 2 and "Did you mean softmax?" in text
    status, _, text = command("check", "--json", "no/such/folder.json")
    assert status == 2 and "cannot write" in text


def test_an_operator_is_checked_by_its_own_name(command):
    status, rows, _ = command("check", "swiglu", "--shape", "4x32", "--run_mode", "emu", "--json", "-")
    assert status == 0 and {row["op"] for row in rows} == {"swiglu"}


def test_the_run_goes_on_after_a_failure_a_crash_and_a_silent_exit(command, own_sample, tmp_path):
    own_sample("a_crash", before="x.dim() == 3 and __import__('os').abort()")
    own_sample("b_exit", before="__import__('os')._exit(0)")
    own_sample("c_<wrong>", powers="pypto.abs(block)")
    folder = own_sample("d_fine").parent
    flags = "--run_mode", "emu", "--jobs", 3, "--json", "-", "--junit", tmp_path / "r.xml"
    status, rows, text = command("check", folder, *flags)

    assert status == 1 and "FAIL 1 of 4 samples in emu mode" in text and "crashed (Aborted)" in text
    whole = text[text.index("d_fine in emu mode") : text.index("PASS d_fine: 5 of 5")]
    assert not any(name in whole for name in ("a_crash", "b_exit", "c_<wrong>"))
    passed = {name: [row["passed"] for row in rows if row["op"] == name] for name in ("a_crash", "b_exit", "d_fine")}
    assert passed == {"a_crash": [True, False], "b_exit": [False], "d_fine": [True] * 5}
    suites = {suite.get("name"): suite.get("failures") for suite in ElementTree.parse(tmp_path / "r.xml").getroot()}
    assert suites == {"a_crash": "1", "b_exit": "1", "c_<wrong>": "4", "d_fine": "0"}


# The sample starts a program that would outlive it, and both hold a pipe open for as long as they live.
HANGS = (
    "import os, subprocess, tempfile; pipe = os.open(os.environ['ALIVE'], os.O_WRONLY); tempfile.mkdtemp('', "
    "'tilebook-'); os.write(pipe, b'!'); subprocess.run(['sh', '-c', 'sleep 600; true'], stdout=pipe)"
)


def test_sigterm_leaves_no_process_and_no_folder(host, own_sample):
    os.mkfifo(alive := host.folder / "alive")
    command = sys.executable, "-m", "tilebook", "check", own_sample("hangs", before=HANGS), "--run_mode", "emu"
    with host.start(*command, ALIVE=alive) as process, alive.open("rb", buffering=0) as pipe:
        pipe.read(1)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
        assert select.select([pipe], [], [], 60)[0] and pipe.read() == b""
        assert "Traceback" not in process.stderr.read()
    assert not host.left_behind()


def test_a_sample_that_hangs_is_stopped(command, own_sample, tmp_path, monkeypatch):
    folder = own_sample("hangs", before="__import__('time').sleep(600)")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    status, rows, _ = command("check", folder, "--run_mode", "emu", "--timeout", "1", "--json", "-")
    assert status == 1 and rows[0]["problem"].startswith("timed out after 1 s")
    assert not list(tmp_path.glob("tilebook-*"))


def test_an_ascii_locale_and_a_home_that_cannot_be_written(host, own_sample):
    rough = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0, "HOME": host.write("file")}
    folder = own_sample("mine", before="print('1 µs ± 2')")
    done = host.tilebook(
        "check",
        folder,
        "--case",
        "matrix",
        "--dtype",
        "fp32",
        "--run_mode",
        "emu",
        ASCEND_PROCESS_LOG_PATH=None,
        **rough,
    )
    assert done.returncode == 0, done.text
    assert r"1 us \xb1 2" in done.stdout
    assert not host.left_behind()


@pytest.mark.parametrize("flag", ["--jobs=0", "--jobs=two", "--devices=", "--devices=0,,1", "--devices=-1"])
def test_bad_jobs_and_devices(command, flag):
    status, _, text = command("check", flag)
    assert status == 2 and "expected" in text
