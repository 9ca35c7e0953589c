"""PyPTO's compiler in a worker: plain errors, its verdict after tiling, limits, and no litter."""

import inspect
import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest
import torch

pypto = pytest.importorskip("pypto")

from tilebook.ascend import interpreter, sim  # noqa: E402
from tilebook.ascend.compiler import Compiled, KernelCall  # noqa: E402
from tilebook.ascend.worker import Worker  # noqa: E402
from tilebook.check.verify import verify  # noqa: E402
from tilebook.contract import catalog  # noqa: E402
from tilebook.contract.operator import Case  # noqa: E402
from tilebook.errors import KernelError, SetupError, UnsupportedError  # noqa: E402


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def kernel(x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), fault):
    rows, width = x.shape
    pypto.set_vec_tile_shapes(64 if fault == "too_big" else 16, width)  # too_big
    for row in pypto.loop(0, rows, 64):
        block = pypto.view(x, [64, width], [row, 0], valid_shape=[pypto.min(rows - row, 64), width])
        if fault == "dtypes":
            block = block + pypto.cast(block, pypto.DT_FP16)  # dtypes
        if fault == "two_axes":
            block = block + pypto.view(x, [1, 1], [0, 0])  # two_axes
        if fault == "past_end":
            block = pypto.view(x, [64, width], [row + 500, 0], valid_shape=[64, width])  # past_end
        if fault == "syntax":
            while rows:  # syntax
                pass
        pypto.assemble(block * 2.0, [row, 0], out)


def tensors():
    return torch.randn(70, 1024), torch.zeros(70, 1024)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("too_big", "exceeds MEM_UB size [196608]. Make the vector tile smaller"),
        ("dtypes", "pypto.cast"),
        ("two_axes", "Broadcast along one axis at a time"),
        ("past_end", "Keep the view inside its tensor"),
        ("syntax", "While is not supported"),
    ],
)
def test_a_compile_error_is_one_line_with_the_cause_and_the_place(fault, cause, capfd):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    marked = next(number for number, line in enumerate(lines, 1) if line.endswith(f"  # {fault}"))
    with pytest.raises(KernelError) as caught:
        sim.run_kernel(kernel, (*tensors(), fault), {})
    message = str(caught.value)
    assert cause in message and "\n" not in message and ".so" not in message
    line = kernel._original_func.__code__.co_firstlineno if fault == "two_axes" else marked  # only emu places that one
    assert message.startswith(f"{__file__}:{line}: ")
    assert capfd.readouterr() == ("", "")


def test_a_failed_compile_spoils_no_later_one_and_nothing_is_left_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, out = tensors()
    before = x.clone()
    with pytest.raises(KernelError):
        sim.run_kernel(kernel, (x, out, "dtypes"), {})
    sim.run_kernel(kernel, (x, out), {"fault": ""})
    assert torch.equal(out, 2 * before) and torch.equal(x, before)
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


def test_sim_works_in_a_process_that_has_used_the_profiler():
    with torch.profiler.profile():
        x, out = tensors()
    sim.run_kernel(kernel, (x, out, ""), {})
    assert torch.equal(out, 2 * x)


def test_the_compilers_files_are_kept_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBOOK_KEEP_OUTPUT", str(tmp_path / "kept"))
    monkeypatch.setattr(sim, "_passed", {})
    sim.run_kernel(kernel, (*tensors(), ""), {})
    assert list(tmp_path.glob("kept/kernel-*/output_*/program.json"))
    assert list(tmp_path.glob("kept/kernel-*/output_*/kernel_aicore/*.cpp"))


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def loses_its_tail(x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]), out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC])):
    pypto.set_vec_tile_shapes(1, 64)
    for column in pypto.loop(0, out.shape[1], 64):
        pypto.set_pass_options(sg_set_scope=1)
        doubled = pypto.view(x, [1, 64], [0, 0]) * 2.0
        tail = pypto.view(doubled, [1, 64], [0, 0], valid_shape=[1, pypto.min(out.shape[1] - column, 64)])
        pypto.assemble(tail + 1.0, [0, column], out)


def test_a_graph_that_is_wrong_only_after_tiling_fails():
    arguments = torch.ones(1, 64), torch.zeros(1, 100)
    sim.interpret(loses_its_tail, arguments, {})
    assert (arguments[1] == 3).all()
    with pytest.raises(KernelError, match="after tiling"):
        sim.run_kernel(loses_its_tail, arguments, {})


def test_a_spilled_tile_of_unaligned_width_is_no_failure():
    operator = catalog.shipped("rms_norm")
    assert verify(operator, operator.arguments(Case("spills", (2, 40_001)), torch.bfloat16), "sim").problem is None


@pytest.mark.parametrize(("verdicts", "message"), [((), "no verdict"), (("PASS", "FAILED", "PASS"), "other values")])
def test_silence_or_one_failed_verdict_is_no_pass(tmp_path, verdicts, message):
    log = "".join(f"f_Pass_36_CodegenPreproc Verify for 1 data view list index 0 result {v}\n" for v in verdicts)
    with pytest.raises(KernelError, match=message):
        sim._require_verdict(KernelCall(kernel, (*tensors(), ""), {}), Compiled(tmp_path, log))


def test_a_shape_too_big_for_the_interpreter_is_refused_before_any_compile(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(UnsupportedError, match="--run_mode emu"):
        sim.run_kernel(kernel, (torch.empty(4096, 1024), torch.empty(4096, 1024), ""), {})


@pytest.mark.parametrize(
    ("job", "limits", "message"),
    [
        (lambda: time.sleep(600), {"seconds": 0.2}, "stopped after 0.2 s"),
        (lambda: (b"x" * 2**28, time.sleep(600)), {"memory": 2**26}, "GB of memory"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), {}, r"crashed \(Segmentation fault\)"),
        (lambda: sys.exit(0), {}, "crashed"),
        (lambda: 1 / 0, {}, "ZeroDivisionError"),
    ],
)
def test_a_worker_that_goes_wrong_is_reported_and_cleared_away(job, limits, message):
    with Worker(job, **limits) as worker, pytest.raises(KernelError, match=message):
        worker.result()
    assert not worker.folder.exists() and not os.path.exists(f"/proc/{worker.pid}")


FAKE_COMPILER = """#!/bin/sh
while [ "$1" != -o ]; do shift; done
echo started >> "$TILEBOOK_CACHE_DIR/builds"
printf half > "$2"
[ -n "$KILL_THE_BUILDER" ] && kill -9 $PPID && exit 1
sleep 2
printf whole > "$2"
"""


def test_the_interpreter_is_built_once_whoever_is_killed_or_races(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(FAKE_COMPILER)
    compiler.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TILEBOOK_CACHE_DIR": str(tmp_path)}
    build = [sys.executable, "-c", "from tilebook.ascend import interpreter; print(interpreter.library().read_text())"]

    killed = subprocess.run(build, env=env | {"KILL_THE_BUILDER": "1"}, capture_output=True, text=True)
    assert killed.returncode == -9 and "Building PyPTO's interpreter" in killed.stderr
    rivals = [subprocess.Popen(build, env=env, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [rival.communicate()[0] for rival in rivals] == ["whole\n"] * 2
    assert (tmp_path / "builds").read_text().count("started") == 2
    (library,) = tmp_path.glob("interpreter/*/**/*.so")
    assert torch.__version__ in library.parent.name and "pypto-0.2.0" in library.parent.name

    library.write_text("cut")
    assert not interpreter._is_whole(library)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SetupError, match=r"apt-get install g\+\+"):
        sim.run_kernel(kernel, (*tensors(), ""), {})
