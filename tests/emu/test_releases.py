"""What emu judges otherwise on PyPTO 9.1, and a few forms that the vendor's later kernels use."""

import pypto
import pytest
import torch

from emu.support import load, run, run_both
from tilebook.emu import KernelFault
from tilebook.environment import versions

X = torch.arange(40.0).view(5, 8)
HEAD = """\
import pypto
@pypto.frontend.jit
def kernel(x: pypto.Tensor([pypto.DYNAMIC, 8]), out: pypto.Tensor([pypto.DYNAMIC, 8])):
"""


@pytest.fixture
def as_9_1(monkeypatch):
    """Its rules for the language, over the installed release's private names."""
    private = {"dtype_attribute": versions.require_tried().dtype_attribute, "always_checks_annotations": False}
    return lambda: monkeypatch.setattr(versions, "in_use", lambda: versions.Version(**vars(versions.V9_1) | private))


def test_an_unroll_list_needs_no_1(tmp_path, as_9_1):
    body = "    for i in pypto.loop(x.shape[0], unroll_list=[2]):\n"
    body += "        pypto.assemble(pypto.view(x, [1, 8], [i, 0], valid_shape=[1, 8]) * 2.0, [i, 0], out)\n"
    with pytest.raises(KernelFault, match="unroll"):
        run(load(tmp_path, HEAD + body), X, torch.empty_like(X))
    as_9_1()
    assert run(load(tmp_path, HEAD + body), X, out := torch.empty_like(X)) == [] and torch.equal(out, X * 2)


def test_a_name_for_an_argument_cannot_be_given_anew(tmp_path, as_9_1):
    loop = "    for i in pypto.loop(x.shape[0]):\n        y = x\n{}        out[i : i + 1, :] = y[i : i + 1, :] * 2.0\n"
    rebinding = HEAD + loop.format("        y = x\n")
    assert run(load(tmp_path, rebinding), X, torch.empty_like(X)) == []
    as_9_1()
    assert run(load(tmp_path, HEAD + loop.format("")), X, torch.empty_like(X)) == []
    with pytest.raises(KernelFault, match=r":6: .*refuses `y = \.\.\.`"):
        run(load(tmp_path, rebinding), X, torch.empty_like(X))


def test_one_element_and_an_unused_empty_tensor_draw_no_warning():
    @pypto.frontend.jit
    def scale(x: pypto.Tensor(), factors: pypto.Tensor(), unused: pypto.Tensor(), out: pypto.Tensor()):
        pypto.experimental.set_operation_options(combine_axis=True)
        for i in pypto.loop(5):
            pypto.assemble(pypto.view(x, [1, 8], [i, 0]) * pypto.view(factors, [1, 1], [0, i]), [i, 0], out)

    assert run(scale, X, X[:1, :5].contiguous(), torch.empty(0), out := torch.empty_like(X)) == []
    assert torch.equal(out, X * X[0, :5, None])


def test_the_indexs_valid_shape_decides_what_is_scattered():
    @pypto.frontend.jit
    def put(cache: pypto.Tensor(), slots: pypto.Tensor(), rows: pypto.Tensor()):
        for _ in pypto.loop(1):
            pypto.set_vec_tile_shapes(2, 8)
            first = pypto.view(slots, [1, 2], [0, 0], valid_shape=[1, 1])
            cache.move(pypto.scatter_update(cache, -2, first, rows))

    for cache, *_ in run_both(put, (torch.zeros(4, 8), torch.tensor([[3, 0]], dtype=torch.int32), X[:2] + 1)):
        assert torch.equal(cache, torch.cat([torch.zeros(3, 8), X[:1] + 1]))


def test_a_view_of_a_paged_cache_gives_only_its_start():
    @pypto.frontend.jit
    def gather(cache: pypto.Tensor(), tokens: pypto.Tensor(), table: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 8)
        for _ in pypto.loop(1):
            rows = pypto.experimental.gather_in_ub(pypto.view(cache, [8, 8], [0, 0]), tokens, table, 8, -2)
            pypto.assemble(rows, [0, 0], out)

    cache, tokens = torch.randn(32, 8), torch.arange(8, dtype=torch.int32)[None]
    run(gather, cache, tokens, torch.tensor([[3]], dtype=torch.int32), out := torch.empty(8, 8))
    assert torch.equal(out, cache[24:])


def test_a_tensor_may_be_declared_anew_and_a_named_symbol_is_0():
    @pypto.frontend.jit
    def double(x: pypto.Tensor(), out: pypto.Tensor(), read_early: bool):
        state = pypto.tensor([5, 8], pypto.DT_FP32)
        state[:] = pypto.tensor([5, 8], pypto.DT_FP32)
        if not read_early:
            state[:] = x * 2.0
        if pypto.SymbolicScalar("unset") + 1 > 0:
            out[:] = state * 1.0

    run(double, X, out := torch.empty_like(X), False)
    assert torch.equal(out, X * 2)
    with pytest.raises(KernelFault, match="uninitialised"):
        run(double, X, out, True)
