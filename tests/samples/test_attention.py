"""attention: known values, random sizes and layouts, its errors and gradients, and what it asks of PyPTO."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from samples.test_launches import calls_on_meta, compile_key, meta
from samples.test_properties import floats, tensors
from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.operator import Case
from tilebook.errors import ArgumentError, DtypeError, UnsupportedError
from tilebook.runtime import backend_for
from tilebook.runtime.sim import kernel_calls

pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")
ATTENTION = catalog.shipped("attention")
CPU = torch.device("cpu")


def one_head(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


@pytest.mark.parametrize(
    ("q", "k", "v", "causal", "wanted"),
    [
        pytest.param([0, 0], [1, 2, 3, 4], [10, 20, 30, 40], True, [20, 25], id="aligned to the last key"),
        pytest.param([0, 0, 0], [1, 2], [10, 20], True, [0, 10, 15], id="a query that sees no key"),
        pytest.param([400], [-500, -500.0025], [10, 20], False, [12.69], id="scores far below zero"),
        pytest.param([400, 400], [-500, -500.0025], [10, 20], True, [10, 12.69], id="those, with a mask"),
    ],
)
def test_known_values(q, k, v, causal, wanted):
    arguments = one_head(*q), one_head(*k), one_head(*v), causal, 1.0
    for attend in ops.attention, ATTENTION.reference:
        assert attend(*arguments).flatten().tolist() == pytest.approx(wanted, abs=0.03)


def test_scores_past_the_range_of_fp16():
    q, k = torch.full((1, 2, 1, 16), 200.0).half(), one_head(200, 201, 199).expand(1, 3, 1, 16).half()
    v = one_head(1, 2, 3).expand(1, 3, 1, 16).half()
    for causal in False, True:
        assert ops.attention(q, k, v, causal).eq(2).all()


@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, False), (3, True), (300, True)])
def test_whole_blocks_of_keys_that_score_minus_infinity_count_for_nothing(queries, causal):
    q, (k, v) = torch.ones(1, queries, 1, 8), torch.randn(2, 1, 2500, 1, 8)
    k[:, :2100, :, 0] = -torch.inf
    wanted = ATTENTION.reference(q, k[:, 2100:], v[:, 2100:], causal, None)
    torch.testing.assert_close(ops.attention(q, k, v, causal), wanted)


@settings(max_examples=12)
@given(st.data(), st.integers(0, 70), st.integers(0, 110), st.sampled_from([1, 7, 16, 40]), floats, st.booleans())
def test_any_sizes_and_layouts(data, queries, keys, dim, dtype, causal):
    batch, kv_heads, group = (data.draw(st.integers(1, 2)) for _ in range(3))
    q = data.draw(tensors((batch, queries, kv_heads * group, dim), dtype))
    k, v = (data.draw(tensors((batch, keys, kv_heads, dim), dtype)) for _ in "kv")
    window = data.draw(st.none() | st.integers(1, 120)) if causal else None
    case = Case("drawn", q.shape, example=lambda *_: {"q": q, "k": k, "v": v}, causal=causal, window=window)
    assert runner.check(ATTENTION, case, dtype, "emu", CPU)["problem"] is None


def test_a_window_counts_the_querys_own_key():
    zeros = one_head(0, 0, 0, 0)
    assert ops.attention(zeros, zeros, one_head(1, 2, 3, 4), True, window=2).flatten().tolist() == [1, 1.5, 2.5, 3.5]


def test_a_query_that_sees_no_key_adds_nothing_to_the_gradients():
    given = [x.requires_grad_() for x in (one_head(0, 0, 0), one_head(0, 0), one_head(1, 3))]
    grads = torch.autograd.grad(ops.attention(*given, causal=True).sum(), given)
    assert [grad.flatten().tolist() for grad in grads] == [[0, 0, 0], [0, 0], [1.5, 0.5]]


def test_training_a_long_head_holds_no_tensor_of_queries_by_keys():
    given = [torch.zeros(1, 8000, 1, 64, requires_grad=True) for _ in "qkv"]
    with backend_for("emu").kernels_off(), ops.track() as calls:
        ops.attention(*given, causal=True).sum().backward()
    assert [call.operator for call in calls] == ["attention", "attention_backward"]
    assert max(call.workspace_bytes for call in calls) < 8000 * 8000 / 8


@pytest.mark.filterwarnings("error:attention has no backward kernel")
def test_gradients_are_pytorchs_even_for_a_query_that_sees_no_key():
    q, k, v = (torch.randn(2, length, heads, 8, requires_grad=True) for length, heads in ((5, 4), (3, 2), (3, 2)))
    grad = torch.randn(q.shape)
    seeing = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q[:, 2:], k, v)), is_causal=True, enable_gqa=True
    )
    wanted = torch.autograd.grad(seeing.transpose(1, 2), (q, k, v), grad[:, 2:])
    torch.testing.assert_close(torch.autograd.grad(ops.attention(q, k, v, causal=True), (q, k, v), grad), wanted)


@pytest.mark.parametrize(
    ("replace", "error", "words"),
    [
        ({"q": torch.ones(3, 4, 8)}, ArgumentError, r"q: expected shape \[batch, seq, heads, dim\]"),
        ({"q": torch.ones(1, 3, 4, 257)}, ArgumentError, "dim from 1 to 256"),
        ({"k": torch.ones(2, 5, 2, 8)}, ArgumentError, r"k: expected shape \[1, seq, kv_heads, 8\]"),
        ({"k": torch.ones(1, 2, 5, 8)}, ArgumentError, "divides q's 4, got 5.*transpose"),
        ({"v": torch.ones(1, 6, 2, 8)}, ArgumentError, r"v: expected shape \[1, 5, 2, 8\]"),
        ({"v": torch.ones(1, 5, 2, 8).half()}, DtypeError, "v: expected the input's dtype"),
        ({"scale": float("nan")}, ArgumentError, "scale: expected a number that is finite"),
        ({"window": 3}, ArgumentError, "window: it needs causal=True"),
        ({"window": 0, "causal": True}, ArgumentError, "window: expected 1 or more"),
    ],
)
def test_bad_arguments_are_named(replace, error, words):
    given = {"q": torch.ones(1, 3, 4, 8), "k": torch.ones(1, 5, 2, 8), "v": torch.ones(1, 5, 2, 8)}
    with pytest.raises(error, match=words):
        ops.attention(**given | replace)


def test_a_tensor_too_large_for_the_chip_is_refused():
    with pytest.raises(UnsupportedError, match="Split the batch"):
        calls_on_meta("attention", meta(64, 1, 32, 128), *[meta(64, 2**15, 8, 128)] * 2)


def kernels(sizes):
    shapes = [[meta(batch, queries, 8, 64), *[meta(batch, keys, 2, 64)] * 2] for batch, queries, keys in sizes]
    return {compile_key(launch) for each in shapes for launch in calls_on_meta("attention", *each, causal=True)}


def test_growing_lengths_and_batches_need_few_kernels():
    assert len(kernels((1 + keys % 5, 1, keys) for keys in range(2, 70_000, 9999))) == 2  # a short cache, and a long
    assert len(kernels((2, 300, keys) for keys in range(301, 70_000, 9999))) == 1
    assert len(kernels((2, keys, keys) for keys in range(300, 500, 33))) == 1  # with no cache, one block is all
    assert len(kernels((1, length, length) for length in [*range(1, 2049, 13), 2048, 8999])) == 8


@pytest.mark.parametrize("queries", [1, 9])
def test_a_cache_with_its_heads_first_is_read_in_place(queries):
    q, (k, v) = torch.ones(2, queries, 6, 16), torch.ones(2, 2, 3, 20, 16).transpose(2, 3)
    (launch,) = kernel_calls(ATTENTION, ATTENTION.bind(q, k, v, causal=True))
    assert [x.data_ptr() for x in launch.tensors[:3]] == [x.data_ptr() for x in (q, k, v)]
