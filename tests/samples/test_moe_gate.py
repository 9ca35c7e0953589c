"""moe_gate: known values, its gradient among ties, and what it refuses."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.contract import catalog
from tilebook.errors import ArgumentError, ArgumentTypeError, UnsupportedError

MOE_GATE = catalog.shipped("moe_gate")


@pytest.mark.parametrize(("renormalize", "expected"), [(False, [0.5, 0.25]), (True, [2 / 3, 1 / 3])])
def test_known_values(renormalize, expected):
    weights, ids = ops.moe_gate(torch.tensor([1.0, 4, 1, 2, 0]).log(), 2, renormalize)
    assert weights.tolist() == pytest.approx(expected) and ids.tolist() == [1, 3] and ids.dtype == torch.int32


def test_experts_whose_weights_underflow_are_still_ranked():
    assert ops.moe_gate(torch.tensor([-300.0, 0, -200, -math.inf, -250]), 4)[1].tolist() == [1, 2, 4, 0]


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(1, 70), st.data())
def test_among_ties_the_ids_are_distinct_and_pick_the_largest(tokens, experts, data):
    logits, k = torch.randint(4, (tokens, experts)).bfloat16(), data.draw(st.integers(1, experts))
    ids = ops.moe_gate(logits, k)[1].long()
    assert torch.equal(logits.gather(1, ids), logits.topk(k).values)
    assert all(len(set(row)) == k for row in ids.tolist())


def gradient_following(ids, logits, grad, renormalize):
    wide = logits.detach().double().requires_grad_()
    weights = wide.softmax(-1).gather(-1, ids.long())
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    return torch.autograd.grad(weights, wide, grad.double())[0].to(logits.dtype)


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_gradient_follows_the_ids_however_ties_were_broken(renormalize):
    logits, grad = torch.randn(512, 128).bfloat16().requires_grad_(), torch.randn(512, 8).bfloat16()
    weights, ids = ops.moe_gate(logits, 8, renormalize)
    weights.backward(grad)
    torch.testing.assert_close(logits.grad, gradient_following(ids, logits, grad, renormalize))

    last_first = 127 - logits.flip(-1).sort(descending=True, stable=True).indices[:, :8].int()
    assert not torch.equal(last_first, ids)
    found = MOE_GATE.backward(grad, None, weights, last_first, logits.detach(), 8, renormalize)[0]
    torch.testing.assert_close(found, gradient_following(last_first, logits, grad, renormalize))


@pytest.mark.parametrize(
    ("experts", "k", "error", "message"),
    [
        (4, 5, ArgumentError, "k: expected 1 to the number of experts, 4, got 5"),
        (4, 0, ArgumentError, "got 0"),
        (4, 2.0, ArgumentTypeError, "k: expected an int"),
        (5000, 2, UnsupportedError, "holds 4,704 and not 5,000"),
    ],
)
def test_what_it_refuses(experts, k, error, message):
    with pytest.raises(error, match=message):
        ops.moe_gate(torch.ones(2, experts), k)
