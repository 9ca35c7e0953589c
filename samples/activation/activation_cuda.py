"""SiLU, GELU, SwiGLU and GeGLU in Triton: one kernel, which reads each input once and writes the output once."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.blocks import load_block, store_block
from tilebook.cuda.formulas import activate
from tilebook.cuda.launch import Launch, cdiv, laid_out_like, next_power_of_2, planned
from tilebook.cuda.toolchain import tl, triton

# Two 16-byte loads for each thread and input. Many small programs hide memory's latency better than a few long ones.
BLOCK_BYTES = 4096
WARPS = 4


@triton.jit
def activation_kernel(
    out: tl.tensor, x: tl.tensor, up: tl.tensor, height: tl.tensor, width: tl.tensor,
    x_stride: tl.tensor, up_stride: tl.tensor, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = act(x), times `up` unless that is None. The inputs' rows may lie apart, as in a packed gate/up tensor."""
    across = (width - 1) // COLUMNS + 1
    # 64-bit offsets, or they would wrap past 2^31 elements.
    top = (tl.program_id(0) // across).to(tl.int64) * ROWS
    left = (tl.program_id(0) % across).to(tl.int64) * COLUMNS
    row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    mask = (row < height) & (column < width)
    whole = (top + ROWS <= height) & (left + COLUMNS <= width)

    # Both loads come before any arithmetic, so that they wait for memory together.
    value = load_block(x + row * x_stride + column, mask, whole)
    factor = 1.0
    if up is not None:
        factor = load_block(up + row * up_stride + column, mask, whole)
    # EDIT: the formula. It is computed in fp32 and rounded once.
    store_block(out + row * width + column, activate(value, ACTIVATION) * factor, mask, whole)


@planned
def plan(
    activation: str, shape: torch.Size, order: tuple[int, ...], itemsize: int, *strides: tuple[int, ...]
) -> Launch | None:
    """See the two inputs as rows, in the output's memory `order`. None if their strides do not allow that."""
    axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=order.__getitem__)
    width = height = 1
    while axes and all(stride[axes[0]] == width for stride in strides):
        width *= shape[axes.pop(0)]
    row_strides = [stride[axes[0]] if axes else 0 for stride in strides]
    for axis in axes:
        if any(stride[axis] != height * step for stride, step in zip(strides, row_strides, strict=True)):
            return None
        height *= shape[axis]

    block = BLOCK_BYTES // itemsize
    # A packed row such as 11,008 is no multiple of a block: narrower blocks of several rows waste less of the last.
    columns = block if height == 1 else min(next_power_of_2(width), block // 8)
    return Launch(
        activation_kernel, cdiv(height, block // columns) * cdiv(width, columns), height=height, width=width,
        x_stride=row_strides[0], up_stride=row_strides[1], ACTIVATION=activation, ROWS=block // columns,
        COLUMNS=columns, num_warps=WARPS,
    )  # fmt: skip


def run(activation: str, out: Tensor, x: Tensor, up: Tensor | None = None) -> None:
    start = plan(activation, out.shape, out.stride(), out.itemsize, x.stride(), (x if up is None else up).stride())
    if start:
        start(out, x, up)
    else:  # rare: layouts that disagree, or gaps along several axes
        run(activation, out, laid_out_like(out, x), None if up is None else laid_out_like(out, up))


def gelu_form(approximate: str, dtype: torch.dtype) -> str:
    if approximate == "tanh":
        return "gelu_tanh"
    return "gelu_bf16" if dtype == torch.bfloat16 else "gelu"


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
