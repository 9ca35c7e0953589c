"""tilebook run."""

import subprocess
import sys
from pathlib import Path

import pytest

from tilebook import cli

SCRIPT = """\
import sys, threading
import pypto, torch

def make(mode):
    @pypto.frontend.jit(runtime_options={"run_mode": mode})
    def double(x: pypto.Tensor(), out: pypto.Tensor(), rows: int):
        pypto.set_vec_tile_shapes(4, 8)
        out[0:rows, :] = pypto.view(x, [rows, 8], [0, 0], valid_shape=[rows, 8]) * 2.0
    return double

def call(rows):
    out = torch.zeros(4, 8)
    make(pypto.RunMode.SIM)(torch.ones(4, 8), out, rows)
    print("sum", int(out.sum()))

if __name__ == "__main__":
"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(main, *options, arguments=()):
        script = tmp_path / "script.py"
        script.write_text(SCRIPT + "".join(f"    {line}\n" for line in main.splitlines()))
        # PyTorch cannot forget a device, so the stand-in is tested in processes of its own.
        status = cli.main(["run", "--no-npu", *options, str(script), *arguments])
        printed, said = capsys.readouterr()
        return status, printed, said.partition("\n")[2] if said.startswith("tilebook: no chip is in use") else said

    return run


@pytest.mark.parametrize("options", [(), ("--run_mode", "sim"), ("--run-mode=emu",)])
def test_kernels_compute_real_values(run, options):
    assert run("call(4)", *options)[:2] == (0, "sum 64\n")


def test_everything_after_the_script_is_its_own(run, tmp_path):
    (tmp_path / "neighbour_of_the_script.py").write_text("")
    arguments = ["--run_mode", "npu", "--run", "--allow-partial", "-h", "--", "x"]
    before = sys.argv[:], sys.path[:]
    assert run("import neighbour_of_the_script\nprint(sys.argv[1:])", arguments=arguments) == (0, f"{arguments}\n", "")
    assert (sys.argv, sys.path) == before


@pytest.mark.parametrize(("stop", "status", "said"), [("", 0, ""), ("0", 0, ""), ("7", 7, ""), ("'no'", 1, "no\n")])
def test_the_scripts_exit_status_is_kept(run, stop, status, said):
    assert run(f"call(4)\nsys.exit({stop})") == (status, "sum 64\n", said)


def test_a_fault_exits_1_and_shows_only_the_users_frames(run):
    status, _, said = run("call(5)")
    assert status == 1
    assert "script.py:8: this view reads [0:5, 0:8] of `x`" in said and "Fix: " in said
    assert [line.split()[-1] for line in said.splitlines() if line.startswith("  File")] == [
        "<module>",
        "call",
        "double",
    ]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "main", ["try: call(5)\nexcept Exception: sys.exit(0)", "threading.Timer(0.05, call, [5]).start()"]
)
def test_a_fault_that_the_script_survives_still_exits_1(run, main):
    status, _, said = run(main)
    assert status == 1 and "[bounds]" in said


@pytest.mark.parametrize("mode", ["emu", "sim"])
def test_a_partial_output_exits_1_unless_allowed(run, mode):
    status, printed, said = run("call(3)\nsys.exit(0)", "--run_mode", mode)
    assert (status, printed) == (1, "sum 48\n")
    assert "script.py:8: 8 of the 32 elements of `out` were never written" in said
    assert run("call(3)", "--run_mode", mode, "--allow-partial")[0] == 0


def test_exit_handlers_run_last_first_while_kernels_still_work(run):
    main = "import atexit\natexit.register(call, 4)\natexit.register(print, 1)\n"
    main += "atexit.unregister(atexit.register(exit))"
    assert run(main) == (0, "1\nsum 64\n", "")
    status, _, said = run("import atexit\natexit.register(call, 5)")
    assert status == 1 and "[bounds]" in said


def test_the_scripts_own_failure_outranks_a_partial_output(run):
    assert run("call(3)\nsys.exit(7)")[0] == 7


@pytest.mark.parametrize("argv", [[], ["no_such_script.py"], ["-m"], ["-m", "no_such_script.part"]])
def test_a_missing_script_is_a_usage_error(argv, capsys):
    assert cli.main(["run", "--no-npu", *argv]) == 2
    assert "script" in capsys.readouterr().err


DOUBTFUL = """\
@pypto.frontend.jit
def invert(x: pypto.Tensor(), out: pypto.Tensor()):
    out[:] = pypto.reciprocal(
        x
    ){}
invert(torch.ones(4, 8), torch.ones(4, 8))
"""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "comment", "status"),
    [
        ("", "", 1),
        ("--ignore padding,reciprocal", "", 0),
        ("--ignore padding", "", 1),
        ("", "  # tilebook: ignore", 0),
        ("", "  # tilebook: ignore[padding, reciprocal]", 0),
        ("", "  # tilebook: ignore[padding]", 1),
    ],
)
def test_strict_makes_a_fault_of_each_warning_that_is_not_silenced(run, options, comment, status):
    found, _, said = run(DOUBTFUL.format(comment), "--strict", *options.split())
    assert (found, "script.py:19: the chip's reciprocal" in said) == (status, bool(status))


def test_an_unknown_kind_is_a_usage_error(run):
    status, printed, said = run("call(4)", "--ignore", "paddng")
    assert (status, printed) == (2, "") and "'paddng'" in said and " padding, " in said


def test_a_suite_written_for_a_chip_passes_on_the_stand_in():
    command = [sys.executable, "-m", "tilebook", "run", "-m", "pytest", "-q", "-pno:cacheprovider", "--noconftest"]
    suite = Path(__file__).with_name("npu_suite.py")
    done = subprocess.run([*command, suite], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
    assert done.stdout.startswith("tilebook: no chip is in use")


def test_the_scripts_exception_ends_the_process_as_under_python(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT + "    call(4)\n    assert False, 'mismatch'\n")
    command = [sys.executable, "-m", "tilebook", "run", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "sum 64\n")
    assert done.stderr.endswith("AssertionError: mismatch\n") and "runpy" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]
