"""tilebook run."""

import subprocess
import sys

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
        status = cli.main(["run", *options, str(script), *arguments])
        return status, *capsys.readouterr()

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


def test_the_scripts_own_failure_outranks_a_partial_output(run):
    assert run("call(3)\nsys.exit(7)")[0] == 7


@pytest.mark.parametrize("argv", [[], ["no_such_script.py"]])
def test_a_missing_script_is_a_usage_error(argv, capsys):
    assert cli.main(["run", *argv]) == 2
    assert "script" in capsys.readouterr().err


def test_the_scripts_exception_ends_the_process_as_under_python(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT + "    call(4)\n    assert False, 'mismatch'\n")
    command = [sys.executable, "-m", "tilebook", "run", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "sum 64\n")
    assert done.stderr.endswith("AssertionError: mismatch\n") and "runpy" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]
