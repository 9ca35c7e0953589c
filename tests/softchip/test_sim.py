"""A call in the sim mode: plain errors, the device code's values, and no litter."""

import collections
import inspect
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch

pypto = pytest.importorskip("pypto")

from emu.support import on_chip  # noqa: E402
from tilebook import emu  # noqa: E402
from tilebook.ascend import private  # noqa: E402
from tilebook.ascend.compiler import KernelCall  # noqa: E402
from tilebook.emu import host_kernels  # noqa: E402
from tilebook.emu.host import simulate  # noqa: E402
from tilebook.errors import KernelError, SetupError, UnsupportedError  # noqa: E402
from tilebook.softchip import launch  # noqa: E402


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
        if fault == "syntax":
            while rows:  # syntax
                pass
        pypto.assemble(block * 2.0, [row, 0], out)


def line_marked(mark):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))


def tensors():
    return torch.randn(70, 1024), torch.zeros(70, 1024)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("too_big", "exceeds MEM_UB size [196608]. Make the vector tile smaller"),
        ("dtypes", "pypto.cast"),
        ("two_axes", "Broadcast along one axis at a time"),
        ("syntax", "While is not supported"),
    ],
)
def test_a_compile_error_is_one_line_with_the_cause_and_the_place(fault, cause, capfd):
    launch.prepare()  # the first build on a machine says so
    capfd.readouterr()
    with pytest.raises(KernelError) as caught:
        on_chip(kernel, *tensors(), fault)
    message = str(caught.value)
    assert cause in message and "\n" not in message and ".so" not in message
    # PyPTO gives no line for a broadcast. In the sim mode, emu finds it first.
    line = kernel._original_func.__code__.co_firstlineno if fault == "two_axes" else line_marked(fault)
    assert message.startswith(f"{__file__}:{line}: ")
    assert capfd.readouterr() == ("", "")


def test_a_failed_compile_spoils_no_later_one_and_nothing_is_left_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, out = tensors()
    before = x.clone()
    with pytest.raises(KernelError):
        on_chip(kernel, x, out, "dtypes")
    on_chip(kernel, x, out, fault="")
    assert torch.equal(out, 2 * before) and torch.equal(x, before)
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


def test_sim_works_in_a_process_that_has_used_the_profiler():
    with torch.profiler.profile():
        x, out = tensors()
    on_chip(kernel, x, out, "")
    assert torch.equal(out, 2 * x)


def test_the_compilers_files_are_kept_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBOOK_KEEP_OUTPUT", str(tmp_path / "kept"))
    on_chip(kernel, *tensors(), "")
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
    emu.run_kernel(loses_its_tail, arguments, {})
    assert (arguments[1] == 3).all()
    with pytest.raises(KernelError, match="past the end of `out`"):
        on_chip(loses_its_tail, *arguments)


def test_a_spilled_tile_of_unaligned_width_is_no_failure():
    (note,) = simulated(six_live, -torch.rand(12, 1021), torch.zeros(12, 1021), 12)
    assert "spills" in note


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SetupError, match=r"apt-get install g\+\+"):
        on_chip(kernel, *tensors(), "")


def simulated(function, *arguments):
    """The notes of one call in the sim mode."""
    return simulate(KernelCall(function, arguments, {}))


@pytest.fixture(autouse=True)
def no_earlier_launch(monkeypatch):
    monkeypatch.setattr(launch, "_recent", collections.deque())


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def blocks(x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), habit):
    pypto.set_vec_tile_shapes(8, 32)
    for row in pypto.loop(0, x.shape[0], 8):
        valid = [pypto.min(x.shape[0] - row, 8), 32]
        block = pypto.view(x, [8, 32], [row, 0], valid_shape=valid)
        ones = pypto.full([8, 32], 1.0, x.dtype)
        if habit == "race":
            pypto.assemble(block * 2.0, [0, 0], out)  # race
        elif habit == "padding":
            pypto.assemble(ones + block, [row, 0], out)  # padding
        elif habit == "tail_first":
            pypto.assemble(block + ones, [row, 0], out)
        elif habit == "int8":
            narrow = pypto.cast(block, pypto.DT_INT8, pypto.CastMode.CAST_RINT)  # int8
            pypto.assemble(pypto.cast(pypto.cast(narrow, pypto.DT_FP16), x.dtype), [row, 0], out)
        elif habit == "sign":
            pypto.assemble(pypto.sign(block), [row, 0], out)
        elif habit == "truncate":
            pypto.assemble(pypto.cast(pypto.cast(block, pypto.DT_INT32), x.dtype), [row, 0], out)
        elif habit == "row_number":
            number = pypto.full([8, 32], row, pypto.DT_INT32, valid_shape=valid)
            pypto.assemble(block + pypto.cast(number, x.dtype), [row, 0], out)
        else:
            pypto.assemble(block * 2.0, [row, 0], out)


@pytest.mark.filterwarnings("ignore::tilebook.emu.KernelWarning")
@pytest.mark.parametrize(
    ("habit", "words"), [("race", "[overlap]"), ("padding", "[padding]"), ("int8", "Fix: go through fp16.")]
)
def test_a_wrong_kernel_fails_by_line(habit, words):
    with pytest.raises(KernelError) as caught:
        simulated(blocks, torch.randn(20, 32), torch.zeros(20, 32), habit)
    assert str(caught.value).startswith(f"{__file__}:{line_marked(habit)}: ") and words in str(caught.value)


@pytest.mark.filterwarnings("ignore::tilebook.emu.KernelWarning")
@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        ("tail_first", lambda x: x + 1),
        ("truncate", torch.trunc),
        ("sign", torch.sign),
        ("row_number", lambda x: x + torch.arange(20)[:, None] // 8 * 8),
    ],
)
def test_the_values_are_the_chips(habit, expected):
    x, out = 4 * torch.randn(20, 32), torch.zeros(20, 32)
    assert simulated(blocks, x, out, habit) == [] and torch.equal(out, expected(x))


def test_a_call_compiles_once_whatever_its_outputs_held_but_new_inputs_get_new_values(monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    x = torch.randn(21, 32)
    for prefill in 0.0, torch.nan:
        out = torch.full_like(x, prefill)
        assert simulated(blocks, x, out, "") == [] and torch.equal(out, 2 * x)
    assert len(forks) == 1
    simulated(blocks, x + 1, out, "")
    assert torch.equal(out, 2 * (x + 1)) and len(forks) == 2


def test_nothing_that_emu_wrote_stays():
    x, out, untouched = torch.randn(22, 32), torch.zeros(30, 32), torch.zeros(8, 32)
    simulate(KernelCall(blocks, (x, out, ""), {}), emulate=lambda *_: out.fill_(7))
    assert torch.equal(out, torch.cat([2 * x, untouched]))


def test_a_repeated_call_keeps_what_it_does_not_write():
    x = torch.randn(22, 32)
    for prefill in 1.0, 2.0:
        on_chip(blocks, x, out := torch.full((30, 32), prefill), "")
        assert torch.equal(out[:22], 2 * x) and (out[22:] == prefill).all()


def test_a_call_that_emu_cannot_follow_is_judged_by_its_device_code():
    x, out = torch.randn(22, 32), torch.zeros(22, 32)
    assert simulate(KernelCall(blocks, (x, out, ""), {}), emulate=lambda *_: 1 / 0) == []
    assert torch.equal(out, 2 * x)


def test_the_chips_rules_hold_for_a_script_too():
    with pytest.raises(KernelError, match="no cast from fp32 to int8"), host_kernels("sim", ignore=["cast-pair"]):
        blocks(torch.randn(8, 32), torch.zeros(8, 32), "int8")


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def top(x: pypto.Tensor([pypto.STATIC, pypto.STATIC]), ids: pypto.Tensor([pypto.STATIC, pypto.STATIC]), largest):
    pypto.set_vec_tile_shapes(4, 64)
    ids[:] = pypto.topk(x, 8, -1, largest)[1]


@pytest.mark.parametrize(("width", "largest"), [(64, True), (300, False)])
def test_ties_in_a_top_k_are_no_disagreement(width, largest):
    x, ids = torch.randn(8, width).round(), torch.zeros(8, 8, dtype=torch.int32)
    assert simulated(top, x, ids, largest) == []
    assert torch.equal(x.gather(1, ids.long()), x.topk(8, largest=largest).values)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def write_rows(rows: pypto.Tensor([...]), slots: pypto.Tensor([...]), cache: pypto.Tensor([...])):
    pypto.set_vec_tile_shapes(2, 32)
    cache[:] = pypto.scatter_update(cache, -2, slots, rows)


def test_a_negative_slot_is_skipped_as_on_the_chip():
    rows, cache = torch.randn(4, 32), torch.zeros(8, 32)
    simulated(write_rows, rows, torch.tensor([[-1], [5], [2], [7]], dtype=torch.int32), cache)
    assert torch.equal(cache[[5, 2, 7]], rows[1:]) and cache.count_nonzero() == 3 * 32


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def six_live(x: pypto.Tensor([pypto.STATIC, pypto.STATIC]), out: pypto.Tensor([pypto.STATIC, pypto.STATIC]), rows):
    pypto.set_vec_tile_shapes(rows, 1024)  # six_live
    pypto.set_pass_options(sg_set_scope=1)
    a = x * 2.0
    b = pypto.exp(a)
    c = pypto.exp(b * a)
    d = pypto.exp(c + b)
    out[:] = ((pypto.exp(d * c) * d + c) * b + a) * x


def with_tiles_of(rows):
    return simulated(six_live, -torch.rand(rows, 1024), torch.zeros(rows, 1024), rows)


def test_a_spill_is_a_warning_whose_advice_ends_it():
    (note,) = with_tiles_of(12)
    assert note.startswith(f"warning: {__file__}:{line_marked('six_live')}: ") and "holds 196,608" in note
    assert with_tiles_of(12) == [note]
    assert with_tiles_of(12 * int(re.search(r"(\d+)% of", note)[1]) // 100) == []


def test_an_overflow_gives_its_figures():
    with pytest.raises(KernelError, match=r"needs 245,760 bytes, and the buffer holds 196,608\. Shrink .* to 72%"):
        with_tiles_of(20)


def test_a_space_in_the_temporary_folder_fails_no_kernel(tmp_path, monkeypatch):
    (folder := tmp_path / "a b;c").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    x, out = torch.randn(23, 32), torch.zeros(23, 32)
    assert simulated(blocks, x, out, "") == [] and torch.equal(out, 2 * x)


def lose_the_tasks():
    (listing,) = Path("output").glob("*/dyn_topo.txt")
    listing.write_text(listing.read_text().splitlines(keepends=True)[0])


@pytest.mark.parametrize(
    ("mishap", "error", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), KernelError, "PyPTO crashed"),
        (lose_the_tasks, UnsupportedError, "not what it sent"),
    ],
)
def test_the_scheduler_gets_one_more_try(mishap, error, words, tmp_path, monkeypatch):
    create, mishaps = private.HostProgram.__init__, [tmp_path / str(number) for number in range(3)]

    def with_mishaps(program, run, arguments):
        def unlucky(*args):
            run(*args)
            for each in [each for each in mishaps if not each.exists()][:1]:
                each.touch()
                mishap()

        create(program, unlucky, arguments)

    monkeypatch.setattr(private.HostProgram, "__init__", with_mishaps)
    x, out = torch.randn(70, 8), torch.zeros(70, 8)
    with pytest.raises(error, match=words):
        launch.run(KernelCall(kernel, (x, out, ""), {}))
    assert not out.any()
    launch.run(KernelCall(kernel, (x, out, ""), {}))
    assert torch.equal(out, 2 * x) and all(each.exists() for each in mishaps)
