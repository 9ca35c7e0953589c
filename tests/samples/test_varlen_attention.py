"""varlen_attention: each sequence alone, its one launch and one compile, and bad offsets."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from samples.test_launches import calls_on_meta, compile_key, meta
from tilebook import ops
from tilebook.contract import catalog
from tilebook.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")
DENSE = catalog.shipped("attention").reference


def offsets(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def test_a_window_starts_again_with_each_sequence():
    zeros, v = torch.zeros(8, 1, 1), torch.arange(1.0, 9).view(8, 1, 1)
    out = ops.varlen_attention(zeros, zeros, v, offsets(4, 3), offsets(4, 3), causal=True, window=2)
    assert out.flatten().tolist() == [1, 1.5, 2.5, 3.5, 5, 5.5, 6.5, 0]


@settings(max_examples=12)
@given(
    lengths=st.lists(st.tuples(*[st.integers(0, 9) | st.sampled_from([255, 257, 530])] * 2), max_size=3),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 300),
)
def test_each_sequence_gets_what_it_would_alone(lengths, causal, window):
    torch.manual_seed(0)
    window, (queries, keys) = window if causal else None, ([each[n] for each in lengths] for n in (0, 1))
    shapes = (sum(queries) + 2, 2, 8), *[(sum(keys) + 1, 1, 8)] * 2
    q, k, v = given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    got = ops.varlen_attention(*given, offsets(*queries), offsets(*keys), causal, window=window)
    each = zip(q.split([*queries, 2]), k[:-1].split([*keys, 0]), v[:-1].split([*keys, 0]), strict=True)
    wanted = torch.cat([DENSE(*(x[None] for x in one), causal, None, window)[0] for one in each])
    grad = torch.randn(q.shape)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, given, grad)) for out in (got, wanted)))


def test_a_nan_stays_in_its_own_sequence():
    q, k, v = torch.randn(3, 9, 1, 8)
    k[4:7] = v[4:7] = torch.nan
    out = ops.varlen_attention(q, k, v, offsets(4, 3, 2), offsets(4, 3, 2), causal=True)
    assert out.isnan().any(-1).flatten().tolist() == [False] * 4 + [True] * 3 + [False] * 2


def test_any_lengths_take_one_launch_of_one_kernel_and_no_offset_is_read():
    launches = [
        calls_on_meta("varlen_attention", *[meta(tokens, 4, 64)] * 3, *[meta(count + 1).int()] * 2, causal=True)
        for tokens, count in [(1, 1), (17, 9), (300, 2), (70_000, 500)]
    ]
    assert {len(each) for each in launches} == {1}
    assert len({compile_key(each[0]) for each in launches}) == 1


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([1, 3, 5], r"\[0\]: expected 0, got 1"),
        ([0, 4, 3], r"\[2\]: expected at least the 4 before it, got 3"),
        ([0, 3, 6], r"\[2\]: expected at least 0 and less than 6, got 6"),
        ([0, 5], r": expected shape \[3\]"),
    ],
)
def test_a_bad_offset_is_named(bad, words):
    with pytest.raises(ArgumentError, match=f"^cu_seqlens_k{words}"):
        ops.varlen_attention(*torch.ones(3, 5, 1, 8), offsets(2, 3), torch.tensor(bad, dtype=torch.int32))
