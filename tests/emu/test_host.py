"""emu as a tool: debugging, threads, real sizes, host_kernels, and leaving PyPTO as it was."""

import ast
import inspect
import io
import pdb
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pypto
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from emu.support import load, on_chip, run
from tilebook.emu import KernelFault, run_kernel, syntax
from tilebook.emu.faults import Site
from tilebook.emu.writes import Write, WriteLog
from tilebook.errors import SetupError, UnsupportedError
from tilebook.hosting import cost_model, host_kernels

pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")
X = torch.arange(48.0).reshape(6, 8)


def rows():
    return pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax(x: rows(), out: rows(), visit=None):
    pypto.set_vec_tile_shapes(4, 8)
    count, width = x.shape
    for row in pypto.loop(0, count, 4):
        tile = pypto.view(x, [4, width], [row, 0], valid_shape=[(count - row).min(4), width])
        if visit is not None:
            visit.__call__(tile)  # PyPTO's parser refuses a lambda that is called by its name
        pypto.assemble(pypto.softmax(tile, -1), [row, 0], out)


@pypto.frontend.jit
def copy_rows(x: pypto.Tensor(), out: pypto.Tensor(), start: int, stop: int):
    pypto.set_vec_tile_shapes(4, 8)
    out[start:stop, :] = x[start:stop, :] + 0.0


def test_print_shows_values_and_the_valid_shape(capsys):
    run(softmax, X, torch.empty_like(X), print)
    assert capsys.readouterr().out.endswith(f"Tensor(shape=[4, 8], valid_shape=[2, 8], dtype=DT_FP32)\n{X[4:]}\n")


def test_pass_verify_print_obeys_its_condition(capsys):
    @pypto.frontend.jit
    def chatty(x: rows(), out: rows()):
        for i in pypto.loop(6):
            pypto.pass_verify_print("row ", i, cond=i > 3)
            out[i : i + 1, :] = x[i : i + 1, :]

    run(chatty, X, torch.empty_like(X))
    assert capsys.readouterr().out == "row 4\nrow 5\n"


def test_breakpoint_stops_in_the_kernel_and_what_is_typed_there_is_no_part_of_it(monkeypatch):
    @pypto.frontend.jit
    def stopping(x: rows(), out: rows()):
        for i in pypto.loop(2):
            tile = x[i * 3 : i * 3 + 3, :]
            breakpoint()
            out[i * 3 :, :] = tile + 1.0

    typed, shown = io.StringIO("p pypto.sum(tile, 0).data.tolist(), int(i)\nc\nc\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=typed, stdout=shown, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    out = torch.empty_like(X)
    assert run(stopping, X, out) == []
    assert shown.getvalue().count("stopping()") == 2
    assert f"({X[:3].sum(0).tolist()}, 0)" in shown.getvalue()
    assert torch.equal(out, X + 1)


def test_traceback_leads_through_the_kernel_to_the_helper():
    def helper(tile):
        return {}["missing"]

    with pytest.raises(KeyError) as caught:
        run(softmax, X, torch.empty_like(X), helper)
    in_kernel, in_helper = traceback.extract_tb(caught.tb)[-2:]
    assert in_kernel.line.startswith("visit.__call__(tile)") and in_helper.line == 'return {}["missing"]'


def pypto_state():
    owners = (pypto, pypto.Tensor, pypto.SymbolicScalar, pypto.experimental, pypto.distributed, type(softmax))
    functions = [function for owner in owners for _, function in inspect.getmembers(owner, inspect.isfunction)]
    return [(f, f.__code__, f.__kwdefaults__) for f in functions], repr(pypto.get_current_scope())


def test_pypto_is_as_it_was_after_a_call_and_after_a_fault():
    before = pypto_state()
    with host_kernels():
        softmax(X, torch.empty_like(X), lambda _: pypto.set_pass_options(sg_set_scope=5))
        assert pypto_state()[1] == before[1]
        with pytest.raises(KernelFault):
            softmax(X, torch.empty_like(X), lambda tile: tile + tile.transpose(0, 1))
    assert pypto_state() == before
    out = torch.empty_like(X)
    on_chip(softmax, X, out)
    torch.testing.assert_close(out, X.softmax(-1))


def test_threads_run_side_by_side_and_others_still_see_pypto():
    inside = threading.Barrier(4, timeout=60)

    def call(seed):
        x, out = torch.randn(6, 8, generator=torch.Generator().manual_seed(seed)), torch.empty(6, 8)
        softmax(x, out, lambda _: inside.wait())  # every thread is in the middle of its kernel at once
        return torch.allclose(out, x.softmax(-1))

    with host_kernels(), ThreadPoolExecutor(3) as pool:
        results = pool.map(call, range(3))
        inside.wait()
        declared, smaller = pypto.Tensor([2, 2]), pypto.min(pypto.SymbolicScalar("n"), 4)
        inside.wait()
        assert all(results)
    assert type(declared) is pypto.Tensor and type(smaller) is pypto.SymbolicScalar


def test_first_calls_from_several_threads_never_parse_at_once(monkeypatch):
    """Python 3.11 raises SystemError if they do."""
    parse, held = ast.parse, []
    monkeypatch.setattr(ast, "parse", lambda *args, **kw: held.append(syntax._parsing.locked()) or parse(*args, **kw))
    syntax._nodes.cache_clear()
    syntax._place.cache_clear()
    outs = torch.empty(8, 6, 8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda out: run_kernel(softmax, (X, out), {}), outs))
    assert held and all(held) and torch.allclose(outs, X.softmax(-1))


class CountElements(TorchDispatchMode):
    """Counts the elements that PyTorch makes or overwrites: a stand-in for time and memory that no load can skew."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.total += result.numel()
        return result


@pypto.frontend.jit
def running_sum(x: rows(), out: rows()):
    temp = pypto.tensor(x.shape, x.dtype)
    temp[0:1, :] = x[0:1, :]
    for i in pypto.loop(1, x.shape[0]):
        for _ in pypto.loop(1, submit_before_loop=True):
            temp[i : i + 1, :] = temp[i - 1 : i, :] + x[i : i + 1, :]
    for j in pypto.loop(x.shape[0], submit_before_loop=True):
        out[j : j + 1, :] = x[j : j + 1, :] + temp[j : j + 1, :]


@pytest.mark.parametrize("kernel", [softmax, running_sum], ids=lambda kernel: kernel.__name__)
def test_work_grows_linearly(kernel):
    def work(count):
        x, out = torch.ones(2, count, 64)
        with CountElements() as counter:
            run(kernel, x, out)
        return counter.total

    assert 3.9 < work(256) / work(64) < 4.1


def test_a_real_size_with_a_tail():
    x = torch.randn(2047, 4096, generator=torch.Generator().manual_seed(0))
    out = torch.empty_like(x)
    assert run(softmax, x, out) == []
    torch.testing.assert_close(out, x.softmax(-1), rtol=1e-5, atol=0)


def test_autograd_and_autocast_do_not_reach_the_kernel():
    @pypto.frontend.jit
    def gram(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = pypto.matmul(x, x, pypto.DT_FP32, b_trans=True)

    out = torch.empty(6, 6)
    with torch.autocast("cpu"):
        run(gram, X.clone().requires_grad_(), out)
    assert torch.equal(out, X @ X.T) and not out.requires_grad


def test_a_tensor_off_the_cpu_is_refused():
    with pytest.raises(UnsupportedError, match=r"`x`.* on meta"):
        run(softmax, X.to("meta"), torch.empty_like(X))


def test_a_lone_call_only_warns_of_a_partial_output():
    (warning,) = run(copy_rows, X, torch.empty_like(X), 0, 4)
    assert warning.kind == "unwritten" and "16 of the 48 elements of `out`" in str(warning)


@pytest.mark.parametrize("mode", ["emu", "sim"])
def test_calls_may_each_fill_a_part(mode):
    out = torch.empty_like(X)
    with host_kernels(mode):
        copy_rows(X, out, 0, 4)
        copy_rows(X[3:], out[3:], 1, 3)
    assert torch.equal(out, X)


@pytest.mark.parametrize("mode", ["emu", "sim"])
def test_a_gap_is_reported_when_the_block_ends_even_if_the_tensor_has_gone(mode):
    with pytest.raises(KernelFault, match=r"8 of the 48 elements of `out` .* \[5, 0\]"), host_kernels(mode):
        copy_rows(X, torch.empty_like(X), 0, 5)
        copy_rows(X, torch.empty_like(X), 0, 6)  # likely at the same address


def test_sim_applies_an_update_in_place_once():
    @pypto.frontend.jit
    def increment(x: pypto.Tensor()):
        pypto.set_vec_tile_shapes(4, 8)
        x[:] = x + 1.0

    x = X.clone()
    with host_kernels("sim"):
        increment(x)
    assert torch.equal(x, X + 1)


def test_a_partial_write_to_a_finished_output_is_an_update():
    out = torch.empty_like(X)
    with host_kernels():
        copy_rows(X, out, 0, 6)
        copy_rows(-X, out, 0, 1)
    assert torch.equal(out, torch.cat([-X[:1], X[1:]]))


def test_allow_partial_keeps_the_rest():
    out = torch.zeros_like(X)
    with host_kernels(allow_partial=True):
        copy_rows(X, out, 2, 4)
    assert torch.equal(out[2:4], X[2:4]) and out.sum() == X[2:4].sum()


def test_the_blocks_own_error_is_not_hidden_by_a_gap():
    with pytest.raises(ZeroDivisionError), host_kernels():
        copy_rows(X, torch.empty_like(X), 0, 1)
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("mode", "comment", "wanted"),
    [("SIM", cost_model.FOLDER, 1), ("NPU", cost_model.FOLDER, 0), ("SIM", "", 0)],
)
def test_the_cost_model_runs_for_a_script_that_reads_its_files(mode, comment, wanted, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(cost_model, "run", lambda *call: calls.append(call))
    kernel = load(
        tmp_path,
        f"import pypto  # {comment}\n@pypto.frontend.jit(runtime_options={{'run_mode': pypto.RunMode.{mode}}})\n"
        "def kernel(x: pypto.Tensor(), out: pypto.Tensor()):\n    out[:] = x + x\n",
    )
    with host_kernels():
        kernel(X, out := torch.empty_like(X))
    assert len(calls) == wanted and torch.equal(out, 2 * X)


def test_npu_is_no_host_mode():
    with pytest.raises(SetupError, match="'emu' or 'sim'"), host_kernels("npu"):
        pass


def boxes(shape):
    sides = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted) for n in shape]
    return st.tuples(*(side.map(lambda ends: slice(*ends)) for side in sides))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.data(), st.lists(st.integers(1, 12), min_size=1, max_size=3))
def test_the_coarse_write_log_agrees_with_one_time_for_each_element(data, shape):
    log, exact = WriteLog(shape), torch.zeros(shape, dtype=torch.int64)
    for time, box in enumerate(data.draw(st.lists(boxes(shape), max_size=6)), 1):
        log.add(time, Write(box, Site("", 0), 0, 0, False))
        exact[box] = time
        window = data.draw(boxes(shape))
        assert log.times_in(window) == sorted(set(exact[window].flatten().tolist()) - {0})
        assert log.is_complete() == exact.all()


def test_what_moved_to_hosting_is_still_found_in_emu():
    from tilebook.emu.standin.tensor import NpuTensor

    from tilebook import emu, hosting
    from tilebook.emu.host import host_kernels as from_host

    assert emu.host_kernels is from_host is host_kernels
    assert emu.standin.NpuTensor is NpuTensor is hosting.standin.NpuTensor
    assert not hasattr(emu, "nothing")
