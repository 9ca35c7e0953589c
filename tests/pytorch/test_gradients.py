"""Gradients, against PyTorch's own."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

from pytorch.support import EXAMPLES, assert_near, each_example
from tilebook import ops
from tilebook.errors import UnsupportedError


@each_example
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_gradients_are_pytorchs_rounded_once(example, dtype, device):
    tensors = example.tensors(device, dtype, requires_grad=True)
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    upstream = torch.randn_like(tensors[0])
    got = grad(example.ours(*tensors), tensors, upstream)
    theirs = grad(example.pytorch(*tensors), tensors, upstream)
    for ours, peer, wanted in zip(got, theirs, grad(example.pytorch(*exact), exact, upstream.double()), strict=True):
        assert ours.dtype == dtype
        rounding, noise = torch.finfo(dtype).eps / 2, 2e-6 * float(wanted.abs().max())
        if example is EXAMPLES["ffn"] and dtype != torch.float32:  # its products take 16-bit operands, as PyTorch's do
            noise = 3 * float((peer - wanted).abs().max())
        torch.testing.assert_close(ours.double(), wanted, rtol=rounding, atol=noise)


@each_example
def test_second_derivatives(example, device):
    def curvature(function):
        (first,) = grad(function(*tensors).square().sum(), tensors[0], create_graph=True)
        return grad(first.square().sum(), tensors[0])[0]

    tensors = example.tensors(device, requires_grad=True)
    assert_near(curvature(example.ours), curvature(example.pytorch))


@pytest.mark.parametrize(
    ("x", "weight", "dx", "dw"),
    [
        ([[[-1, -2], [-3, -4]]], [0.5, 2], [[[0.5, 0.5], [2, 2]]], [-3, -7]),
        ([-2, 0, 3], [0.25], [0.25, 0.25, 1], [-2]),
        ([nan], [0.25], [0.25], [nan]),
        ([inf, -2], [0.25], [1, 0.25], [-2]),
        ([-2, 3], [0.5, 2], [0.5, 1], [-2, 0]),
        (-2, 0.25, 0.25, -2),
    ],
    ids=["channels_on_dim_1", "at_zero", "at_nan", "at_infinity", "per_element", "scalars"],
)
def test_prelu_at_its_edges(x, weight, dx, dw, device):
    x, weight, dx, dw = (torch.tensor(v, dtype=torch.float32, device=device) for v in (x, weight, dx, dw))
    got = grad(ops.prelu(x.requires_grad_(), weight.requires_grad_()).sum(), (x, weight))
    torch.testing.assert_close(got, (dx, dw), rtol=0, atol=0, equal_nan=True)


def test_a_masked_softmax_has_finite_gradients(device):
    x = torch.tensor([[0, -inf, 1.0]], device=device, requires_grad=True)
    assert_near(*(grad(softmax(x, -1)[0, 0], x)[0] for softmax in (ops.softmax, torch.softmax)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_passed_twice(create_graph, device):
    x = torch.randn(7, device=device, requires_grad=True)
    got, wanted = (grad(y.sum(), x, create_graph=create_graph)[0] for y in (ops.swiglu(x, x), F.silu(x) * x))
    assert_near(got, wanted)


def test_plain_ffn_with_only_one_weight_learning(device):
    x, up, down = (torch.randn(shape, device=device) for shape in [(5, 8), (12, 8), (8, 12)])
    up.requires_grad_()
    got, wanted = ops.ffn(x, up, None, down, None), F.linear(F.gelu(F.linear(x, up)), down)
    assert_near(grad(got.sum(), up)[0], grad(wanted.sum(), up)[0])


def test_under_checkpointing_and_autocast(device):
    example = EXAMPLES["ffn"]
    tensors = example.tensors(device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        got = grad(checkpoint(example.ours, *tensors, use_reentrant=False).sum(), tensors)
    for pair in zip(got, grad(example.pytorch(*tensors).sum(), tensors), strict=True):
        assert_near(*pair)


def test_an_input_changed_before_backward_is_caught(device):
    x = torch.randn(4, device=device, requires_grad=True).clone()
    y = ops.silu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_no_gradient_flows_through_linspace(device):
    start = torch.tensor(1.0, device=device, requires_grad=True)
    assert not ops.linspace(start, 3, 3, device=device).requires_grad


def test_forward_mode_is_refused_and_never_zero():
    x = torch.randn(4)
    with pytest.raises(UnsupportedError, match="x: silu has no forward-mode gradient"), forward_ad.dual_level():
        ops.silu(forward_ad.make_dual(x, x))
    with pytest.raises(UnsupportedError, match="no forward-mode gradient"):
        torch.func.jvp(ops.silu, (x,), (x,))
