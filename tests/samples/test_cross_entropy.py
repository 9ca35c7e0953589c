"""cross_entropy: known values, agreement with PyTorch, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.operator import Case
from tilebook.errors import ArgumentError, DtypeError
from tilebook.runtime.estimate import copied_bytes

CROSS_ENTROPY = catalog.shipped("cross_entropy")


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


MATRICES = st.tuples(st.integers(1, 9), st.sampled_from([1, 17, 6000, 11_777, 30_000]))
FURTHER_AXES = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 21, 301]), st.integers(1, 9), st.integers(1, 20))


@settings(max_examples=20)
@given(MATRICES | FURTHER_AXES, st.sampled_from(["mean", "sum", "none"]))
@example((3, 4001, 7, 13), "mean")
def test_it_agrees_with_pytorch(shape, reduction):
    logits, target = (3 * torch.randn(shape)).requires_grad_(), torch.randint(shape[1], (shape[0], *shape[2:]))
    target.view(-1)[1::3] = -1
    ours = ops.cross_entropy(logits, target, -1, reduction)
    theirs = F.cross_entropy(logits.double(), target, ignore_index=-1, reduction=reduction).float()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)))


@pytest.mark.parametrize(("classes", "target"), [(5, 5), (5, -1), (5, 2**32 + 1), (30_000, 30_000), (30_000, -1)])
def test_a_class_that_does_not_exist_is_named(classes, target):
    with pytest.raises(IndexError, match=rf"target\[1\]: .* {classes}, got {target}$"):
        ops.cross_entropy(torch.zeros(2, classes), torch.tensor([0, target]))


def test_a_class_that_does_not_exist_is_named_by_all_its_axes():
    with pytest.raises(IndexError, match=r"target\[1, 0\]: .* 5, got 7$"):
        ops.cross_entropy(torch.zeros(2, 5, 2), torch.tensor([[0, 1], [7, 2]]))


@pytest.mark.parametrize("further", [(), (40,)])
@pytest.mark.parametrize("wrong", [5, -1, 2**32 + 1])
def test_where_targets_cannot_be_checked_a_wrong_one_gives_nan(monkeypatch, further, wrong):
    monkeypatch.setitem(
        CROSS_ENTROPY.check_values.__globals__, "require_indices", lambda *_, **__: None
    )  # as on a chip
    logits, target = torch.zeros(2, 5, *further, requires_grad=True), torch.zeros(2, *further).long()
    target[1] = wrong
    loss = ops.cross_entropy(logits, target, reduction="none")
    loss.backward(torch.ones_like(loss))
    assert all(each[0].isfinite().all() and each[1].isnan().all() for each in (loss, logits.grad))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, lambda x: x.mT.contiguous().mT])
def test_dense_logits_with_a_further_axis_are_not_copied(layout):
    case = Case("dense", (2, 2000, 64), logits=layout)
    for operator in CROSS_ENTROPY, gradients_of(CROSS_ENTROPY):
        assert copied_bytes(operator, operator.arguments(case, torch.float32)) < 0.1 * 2 * 2000 * 64 * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.ones(2, 3, 4)}, ArgumentError, r"target: expected shape \[2, 4\].*classes come last"),
        ({"logits": torch.ones(2, 0)}, ArgumentError, "1 class or more"),
        ({"target": torch.zeros(2)}, DtypeError, "target: expected a dtype among int64, int32"),
        ({"target": torch.zeros(3).long()}, ArgumentError, r"target: expected shape \[2\]"),
        ({"target": torch.zeros(2, device="meta").long()}, ArgumentError, "the logits' device"),
        ({"reduction": "batchmean"}, ArgumentError, "reduction: expected one of"),
    ],
)
def test_what_it_refuses(change, error, message):
    with pytest.raises(error, match=message):
        ops.cross_entropy(**{"logits": torch.ones(2, 3), "target": torch.zeros(2).long()} | change)
