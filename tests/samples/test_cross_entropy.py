"""cross_entropy: known values, agreement with PyTorch, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.errors import ArgumentError, DtypeError


def test_with_every_row_ignored_the_loss_is_nan_and_the_gradient_zero():
    logits = torch.tensor([[1.0, 2, 3]], requires_grad=True)
    loss = ops.cross_entropy(logits, torch.tensor([-100]))
    loss.backward()
    assert loss.isnan() and logits.grad.tolist() == [[0, 0, 0]]


def test_large_logits_lose_no_digits():
    logits = torch.tensor([[1e6, 1e6 + 1, 1e6 + 2]], requires_grad=True)
    loss = ops.cross_entropy(logits, torch.tensor([0]))
    loss.backward()
    assert loss.item() == pytest.approx(2.4076060)
    assert logits.grad[0].tolist() == pytest.approx([0.0900306 - 1, 0.2447285, 0.6652409], rel=1e-5)


def test_an_ignored_row_may_hold_anything():
    logits = torch.tensor([[torch.nan, 1], [0, 0]])
    assert ops.cross_entropy(logits, torch.tensor([-100, 1])).item() == pytest.approx(0.6931472)


@settings(max_examples=15)
@given(st.integers(1, 9), st.sampled_from([1, 17, 6000, 11_777, 30_000]), st.sampled_from(["mean", "sum", "none"]))
def test_it_agrees_with_pytorch(rows, classes, reduction):
    logits, target = (3 * torch.randn(rows, classes)).requires_grad_(), torch.randint(classes, (rows,))
    target[1::3] = -1
    ours = ops.cross_entropy(logits, target, -1, reduction)
    theirs = F.cross_entropy(logits.double(), target, ignore_index=-1, reduction=reduction).float()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)))


@pytest.mark.parametrize(("classes", "target"), [(5, 5), (5, -1), (5, 2**32 + 1), (30_000, 30_000), (30_000, -1)])
def test_a_class_that_does_not_exist_is_named(classes, target):
    with pytest.raises(IndexError, match=rf"target\[1\]: .* {classes}, got {target}$"):
        ops.cross_entropy(torch.zeros(2, classes), torch.tensor([0, target]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.ones(2, 3, 4)}, ArgumentError, "Flatten a batch"),
        ({"target": torch.zeros(2)}, DtypeError, "target: expected a dtype among int64, int32"),
        ({"target": torch.zeros(3).long()}, ArgumentError, r"target: expected shape \[2\]"),
        ({"target": torch.zeros(2, device="meta").long()}, ArgumentError, "the logits' device"),
        ({"reduction": "batchmean"}, ArgumentError, "reduction: expected one of"),
    ],
)
def test_what_it_refuses(change, error, message):
    with pytest.raises(error, match=message):
        ops.cross_entropy(**{"logits": torch.ones(2, 3), "target": torch.zeros(2).long()} | change)
