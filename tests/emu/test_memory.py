"""Kernels that keep state, caches and scratch space in memory: right ones are silent, and bad indices are named."""

import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from emu.support import load, run
from tilebook.emu import KernelFault
from tilebook.hosting import host_kernels

pytestmark = pytest.mark.filterwarnings("error")
X = torch.arange(32.0).view(4, 8)


def kernel_of(folder, parameters, body):
    """The body's first line is line 5 of its file."""
    annotated = ", ".join(f"{name}: pypto.Tensor()" for name in parameters.split())
    head = f"import pypto\n@pypto.frontend.jit\ndef kernel({annotated}):\n    pypto.set_vec_tile_shapes(2, 8)\n"
    return load(folder, head + textwrap.indent(textwrap.dedent(body).strip(), "    "))


def call(kernel, *tensors):
    with host_kernels():
        kernel(*tensors)
    return tensors[-1]


@pytest.mark.parametrize("published", ["state", "state * 1.0"])
def test_state_published_in_every_iteration_ends_as_the_last(published, tmp_path):
    body = f"""
        state = pypto.zeros(1, 8)
        for i in pypto.loop(2):
            for j in pypto.loop(2):
                state[:] = state + pypto.view(x, [1, 8], [2 * i + j, 0])
                pypto.assemble({published}, [0, 0], out)
    """
    assert torch.equal(call(kernel_of(tmp_path, "x out", body), X, torch.zeros(1, 8))[0], X.sum(0))


SCATTER = "pypto.scatter_update({}, -2, pypto.view(slots, [1, 1], [i, 0]), pypto.view(x, [1, 8], [i, 0]))"
CACHE_WRITES = {
    "through a reshape": "cache.move(" + SCATTER.format("flat") + ")",
    "to a second name": "same[:] = " + SCATTER.format("cache"),
    "by assemble": "pypto.assemble(pypto.view(x, [1, 8], [i, 0]) + 0.0, [slots[i, 0], 0], cache)",
}


def cache_writer(folder, how):
    body = f"""
        flat = pypto.reshape(cache, [8, 8], inplace=True)
        for i in pypto.loop(4):
            {CACHE_WRITES[how]}
    """
    return kernel_of(folder, "x slots cache" + " same" * ("same" in body), body), 1 + ("same" in body)


@pytest.mark.parametrize("how", CACHE_WRITES)
def test_cache_keeps_the_rows_that_are_not_written(how, tmp_path):
    kernel, names = cache_writer(tmp_path, how)
    cache, slots = torch.full((8, 8), -1.0), torch.tensor([6, 1, 0, 3], dtype=torch.int32)
    wanted = cache.index_put((slots,), X)
    assert torch.equal(call(kernel, X, slots[:, None], *[cache] * names), wanted)


@pytest.mark.parametrize("how", CACHE_WRITES)
def test_slot_outside_the_cache_is_named_by_line(how, tmp_path):
    kernel, names = cache_writer(tmp_path, how)
    with pytest.raises(KernelFault, match=r":7: (the index|`slots\[1, 0\]` is) 8\b.*\[bounds\]"):
        call(kernel, X, torch.tensor([[6], [8], [0], [3]], dtype=torch.int32), *[torch.zeros(8, 8)] * names)


OWN_INDEX = {
    "gather": "out[i * 2 : i * 2 + 2, :] = pypto.gather(x[0:2, 4:8], 1, wanted[i * 2 : i * 2 + 2, :] - 4)",
    "offset": "out[i * 2 : i * 2 + 2, :] = pypto.view(x, [2, 1], [0, wanted[i * 2 + 1, 0] - 1])",
}


@pytest.mark.parametrize("how", OWN_INDEX)
def test_a_bad_index_is_named_as_the_caller_gave_it_and_not_as_a_tile_counts(how, tmp_path):
    kernel = kernel_of(tmp_path, "x wanted out", f"for i in pypto.loop(2):\n    {OWN_INDEX[how]}")
    with pytest.raises(KernelFault, match=r":6: `wanted\[3, 0\]` is 41, which (is out of|puts this outside)"):
        call(kernel, X, torch.tensor([[4], [5], [6], [41]], dtype=torch.int32), torch.zeros(4, 1))


def test_scatter_update_skips_a_negative_slot(tmp_path):
    kernel, _ = cache_writer(tmp_path, "through a reshape")
    cache = call(kernel, X, torch.tensor([[-1], [1], [-1], [3]]), torch.zeros(8, 8))
    assert torch.equal(cache, torch.zeros(8, 8).index_put((torch.tensor([1, 3]),), X[[1, 3]]))


def test_cache_written_through_one_reshape_is_read_through_another(tmp_path):
    body = f"""
        before, flat = cache[0, :, 0, :], pypto.reshape(cache, [8, 8], inplace=True)
        for i in pypto.loop(4):
            cache.move({SCATTER.format("flat")})
        out[:] = pypto.reshape(cache, [8, 8], inplace=True)[0:4, :] - before
    """
    slots, cache = torch.arange(4, dtype=torch.int32)[:, None], torch.ones(2, 4, 1, 8)
    assert torch.equal(call(kernel_of(tmp_path, "x slots cache out", body), X, slots, cache, X * 0), X - 1)
    assert torch.equal(cache.view(8, 8), torch.cat([X, torch.ones(4, 8)]))


def filled_through_an_alias(folder, flat="pypto.tensor([4, 8], pypto.DT_FP32)", trips=2):
    body = f"""
        flat = {flat}
        for i in pypto.loop({trips}):
            pypto.assemble(pypto.view(x, [2, 8], [2 * i, 0]) * 2.0, [2 * i, 0], flat)
            out[:] = pypto.reshape(flat, [2, 2, 8], inplace=True)
    """
    return call(kernel_of(folder, "x out", body), X, torch.zeros(2, 2, 8))


@pytest.mark.parametrize("flat", ["pypto.tensor([4, 8], pypto.DT_FP32)", "pypto.zeros(4, 8)"])
def test_output_may_be_a_reshape_of_a_temporary_that_is_still_being_filled(flat, tmp_path):
    assert torch.equal(filled_through_an_alias(tmp_path, flat).view(4, 8), 2 * X)


def test_such_an_output_must_be_filled_in_the_end(tmp_path):
    with pytest.raises(KernelFault, match=r":8: 16 of the 32 elements of `out` were never written"):
        filled_through_an_alias(tmp_path, trips=1)


@pytest.mark.parametrize("rows_read", ["rows", "2"])
def test_tile_with_no_valid_rows_may_pass_through_a_temporary(rows_read, tmp_path):
    body = f"""
        for start in (0, 2):
            rows, copy = 2 - start, pypto.tensor([2, 8], pypto.DT_FP32)
            pypto.assemble(pypto.view(x, [2, 8], [start, 0], valid_shape=[rows, 8]) + 1.0, [0, 0], copy)
            pypto.assemble(pypto.view(copy, [2, 8], [0, 0], valid_shape=[{rows_read}, 8]) * 2.0, [start, 0], out)
    """
    kernel = kernel_of(tmp_path, "x out", body)
    if rows_read == "rows":
        assert torch.equal(call(kernel, X[:2], torch.zeros(2, 8)), 2 * X[:2] + 2)
    else:
        with pytest.raises(KernelFault, match=r":8: .*\[uninitialised\]"):
            call(kernel, X[:2], torch.zeros(4, 8))


def test_argument_that_the_kernel_reads_back_is_scratch_space(tmp_path):
    body = """
        for _ in pypto.loop(1):
            pypto.assemble(x + 1.0, [0, 0], scratch)
        for _ in pypto.loop(1):
            pypto.assemble(scratch[0:4, :] * 2.0, [0, 0], out)
    """
    kernel = kernel_of(tmp_path, "x scratch out", body)
    assert torch.equal(call(kernel, X, torch.zeros(16, 8), torch.zeros(4, 8)), 2 * X + 2)
    assert ["`out`" in str(warning) for warning in run(kernel, X, torch.zeros(16, 8), torch.zeros(5, 8))] == [True]


@pytest.fixture(scope="module", params=["ub(cache, some, table, 4, -2)", "l1(cache, some, table, 4, 8, True, True)"])
def gather(request, tmp_path_factory):
    body = f"""
        some = pypto.view(tokens, [1, 8], [0, 0])
        pypto.assemble(pypto.experimental.gather_in_{request.param}, [0, 0], out)
    """
    kernel = kernel_of(tmp_path_factory.mktemp("gather"), "cache tokens table out", body)
    cache = torch.arange(96.0).view(12, 8)
    return lambda *lists: call(kernel, cache, *(torch.tensor([n]).int() for n in lists), torch.zeros(len(lists[0]), 8))


@given(tokens=st.lists(st.integers(0, 11), min_size=1, max_size=8), pages=st.permutations(range(3)))
def test_paged_gather_follows_the_table_and_ignores_unused_entries(gather, tokens, pages):
    in_order = torch.arange(96.0).view(3, 4, 8)[pages].flatten(0, 1)
    assert torch.equal(gather(tokens, [*pages, -1]), in_order[tokens])


@pytest.mark.parametrize(
    ("token", "page", "says"), [(8, 0, "token 8"), (-1, 0, "token -1"), (4, 3, "page 3"), (4, -1, "page -1")]
)
def test_paged_gather_names_what_is_out_of_range(gather, token, page, says):
    with pytest.raises(KernelFault, match=rf":6: the {says} is outside.*\[bounds\]"):
        gather([token], [0, page])
