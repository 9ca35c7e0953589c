"""The activations with no copy of rows that lie apart, 16-byte accesses whatever the size, and a shorter bf16 GELU."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.flat import leftover, takes_leftover
from tilebook.cuda.launch import Launch, laid_out_like, planned
from tilebook.cuda.toolchain import tl, triton

from ..activation_cuda import GELU_FORMS, activate
from .blocks import Strides, over_rows, this_block


@triton.jit
def gelu_bf16(x: tl.tensor) -> tl.tensor:
    """gelu to a tenth of bf16's last place, in two thirds of the instructions: memory then stays the limit.

    The polynomial is a minimax fit of the tail's base-2 logarithm. Past |x| = 14 it keeps falling, so the tail is 0.
    """
    a = tl.abs(x)
    power = -3.85357725e-07 * a + 2.08736657e-05
    power = power * a - 0.000473073273
    power = power * a + 0.00593099561
    power = power * a - 0.0465063789
    power = power * a - 0.468489813
    power = power * a - 1.14672388
    tail = tl.exp2(power * a - 1.0)
    return x * tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def step(
    out: tl.tensor, x: tl.tensor, up: tl.tensor, strides: tl.tuple, ACTIVATION: tl.constexpr,
    row: tl.tensor, column: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    """out = act(x), times `up` unless that is None. It is computed in fp32 and rounded once."""
    out_stride, x_stride, up_stride = strides
    # Both loads come before any arithmetic, so that they wait for memory together.
    value, factor = read(x + row * x_stride + column, mask), 1.0
    if up is not None:
        factor = read(up + row * up_stride + column, mask)
    y = gelu_bf16(value) if ACTIVATION == "gelu_bf16" else activate(value, ACTIVATION)
    tl.store(out + row * out_stride + column, y * factor, mask)


@triton.jit
def rows_kernel(
    out: tl.tensor, x: tl.tensor, up: tl.tensor, height: tl.tensor, width: tl.tensor, strides: tl.tuple,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if ROWS == 1 and takes_leftover(width, COLUMNS):
        step(out, x, up, strides, ACTIVATION, 0, *leftover(width))
    else:
        step(out, x, up, strides, ACTIVATION, *this_block(height, width, ROWS, COLUMNS))


@planned
def plan(activation: str, shape: torch.Size, itemsize: int, *strides: Strides) -> Launch | None:
    return over_rows(rows_kernel, shape, itemsize, *strides, ACTIVATION=activation)


def run(activation: str, out: Tensor, x: Tensor, up: Tensor | None = None) -> None:
    start = plan(activation, out.shape, out.itemsize, out.stride(), x.stride(), (x if up is None else up).stride())
    if start:
        start(out, x, up)
    else:  # rare: layouts that disagree, or gaps along several axes
        run(activation, out, laid_out_like(out, x), None if up is None else laid_out_like(out, up))


def gelu_form(approximate: str, dtype: torch.dtype) -> str:
    return "gelu_bf16" if approximate == "none" and dtype == torch.bfloat16 else GELU_FORMS[approximate]


def launch_silu(out: Tensor, x: Tensor) -> None:
    run("silu", out, x)


def launch_gelu(out: Tensor, x: Tensor, approximate: str) -> None:
    run(gelu_form(approximate, out.dtype), out, x)


def launch_swiglu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    run("silu", out, gate, up)


def launch_geglu(out: Tensor, gate: Tensor, up: Tensor, approximate: str) -> None:
    run(gelu_form(approximate, out.dtype), out, gate, up)


if __name__ == "__main__":
    tilebook.main(__file__)
