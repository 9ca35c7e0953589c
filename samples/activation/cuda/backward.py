"""The activations' gradients in Triton: one pass, which computes the activation again and so needs nothing kept."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import LOG2_E, read, reciprocal
from tilebook.cuda.flat import leftover, takes_leftover
from tilebook.cuda.launch import Launch, laid_out_like, planned
from tilebook.cuda.toolchain import tl, triton

from ..activation_cuda import CUBIC, GELU_FORMS, TANH_SCALE, activate, normal, tanh_power
from .blocks import Strides, over_rows, this_block


# EDIT: the slopes.
@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The derivative of `activate`. The compiler shares the work that the two have in common."""
    if NAME == "silu":
        return slope_of_times_sigmoid(x, x * (LOG2_E / 2), LOG2_E / 2)
    elif NAME == "gelu_tanh":
        square = tl.minimum(x * x, 1e4)  # far out the sigmoid is flat, and its 0 must not meet an overflow
        return slope_of_times_sigmoid(x, tanh_power(x), TANH_SCALE * LOG2_E * (1 + 3 * CUBIC * square))
    else:
        tl.static_assert(NAME == "gelu", "unknown activation")
        below, bell = normal(x)
        return below + x * bell * 0.3989422804014327  # 1 / sqrt(2 pi)


@triton.jit
def slope_of_times_sigmoid(x: tl.tensor, z: tl.tensor, z_slope: tl.tensor) -> tl.tensor:
    """With s = 1 / (1 + 4^-z), it is s + x s (1 - s) ln(4) dz/dx. The smaller of s and 1 - s is formed directly."""
    root = tl.exp2(-tl.abs(z))
    larger = reciprocal(1.0 + root * root)
    smaller = root * root * larger
    return tl.where(x < 0, smaller, larger) + (x * smaller) * (larger * z_slope * (2 / LOG2_E))


@triton.jit
def step(
    grad_x: tl.tensor, grad_up: tl.tensor, grad_out: tl.tensor, x: tl.tensor, up: tl.tensor, strides: tl.tuple,
    ACTIVATION: tl.constexpr, row: tl.tensor, column: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    """grad_x = grad_out * up * act'(x) and grad_up = grad_out * act(x). `up` and either gradient may be None."""
    grad_x_stride, grad_up_stride, grad_out_stride, x_stride, up_stride = strides
    grad = read(grad_out + row * grad_out_stride + column, mask)
    value, factor = read(x + row * x_stride + column, mask), 1.0
    if grad_x is not None:
        if up is not None:
            factor = read(up + row * up_stride + column, mask)
        tl.store(grad_x + row * grad_x_stride + column, grad * (factor * slope(value, ACTIVATION)), mask)
    if grad_up is not None:
        tl.store(grad_up + row * grad_up_stride + column, grad * activate(value, ACTIVATION), mask)


@triton.jit
def activation_backward_kernel(
    grad_x: tl.tensor, grad_up: tl.tensor, grad_out: tl.tensor, x: tl.tensor, up: tl.tensor, height: tl.tensor,
    width: tl.tensor, strides: tl.tuple, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if ROWS == 1 and takes_leftover(width, COLUMNS):
        step(grad_x, grad_up, grad_out, x, up, strides, ACTIVATION, 0, *leftover(width))
    else:
        step(grad_x, grad_up, grad_out, x, up, strides, ACTIVATION, *this_block(height, width, ROWS, COLUMNS))


@planned
def plan(activation: str, shape: torch.Size, itemsize: int, *strides: Strides) -> Launch | None:
    return over_rows(activation_backward_kernel, shape, itemsize, *strides, ACTIVATION=activation)


def run(activation: str, grad_x: Tensor | None, grad_up: Tensor | None, *inputs: Tensor | None) -> None:
    """`inputs` are grad_out, x and up."""
    first = grad_up if grad_x is None else grad_x
    assert first is not None
    strides = [(first if tensor is None else tensor).stride() for tensor in (grad_x, grad_up, *inputs)]
    if start := plan(activation, first.shape, first.itemsize, *strides):
        start(grad_x, grad_up, *inputs)
    elif strides[0] == strides[1]:  # the inputs' layouts disagree
        run(activation, grad_x, grad_up, *(None if t is None else laid_out_like(first, t) for t in inputs))
    else:  # and so do the two gradients'
        run(activation, grad_x, None, *inputs)
        run(activation, None, grad_up, *inputs)


def launch_silu(grad_x: Tensor, grad_out: Tensor, x: Tensor) -> None:
    run("silu", grad_x, None, grad_out, x, None)


def launch_gelu(grad_x: Tensor, grad_out: Tensor, x: Tensor, approximate: str) -> None:
    run(GELU_FORMS[approximate], grad_x, None, grad_out, x, None)


def launch_swiglu(grad_gate: Tensor | None, grad_up: Tensor | None, grad_out: Tensor, gate: Tensor, up: Tensor) -> None:
    run("silu", grad_gate, grad_up, grad_out, gate, up)


def launch_geglu(
    grad_gate: Tensor | None, grad_up: Tensor | None, grad_out: Tensor, gate: Tensor, up: Tensor, approximate: str
) -> None:
    run(GELU_FORMS[approximate], grad_gate, grad_up, grad_out, gate, up)


if __name__ == "__main__":
    tilebook.main(__file__)
