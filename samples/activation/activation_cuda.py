"""SiLU, GELU, SwiGLU and GeGLU in Triton: one kernel, which reads each input once and writes the output once."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.flat import leftover, takes_leftover
from tilebook.cuda.launch import Launch, laid_out_like, planned
from tilebook.cuda.toolchain import tl, triton

from .cuda.blocks import Strides, over_rows, this_block
from .cuda.formulas import activate, gelu_form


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
    tl.store(out + row * out_stride + column, activate(value, ACTIVATION) * factor, mask)


@triton.jit
def activation_kernel(
    out: tl.tensor, x: tl.tensor, up: tl.tensor, height: tl.tensor, width: tl.tensor, strides: tl.tuple,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if ROWS == 1 and takes_leftover(width, COLUMNS):
        step(out, x, up, strides, ACTIVATION, 0, *leftover(width))
    else:
        step(out, x, up, strides, ACTIVATION, *this_block(height, width, ROWS, COLUMNS))


@planned
def plan(activation: str, shape: torch.Size, itemsize: int, *strides: Strides) -> Launch | None:
    return over_rows(activation_kernel, shape, itemsize, *strides, ACTIVATION=activation)


def run(activation: str, out: Tensor, x: Tensor, up: Tensor | None = None) -> None:
    start = plan(activation, out.shape, out.itemsize, out.stride(), x.stride(), (x if up is None else up).stride())
    if start:
        start(out, x, up)
    else:  # rare: layouts that disagree, or gaps along several axes
        run(activation, out, laid_out_like(out, x), None if up is None else laid_out_like(out, up))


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
