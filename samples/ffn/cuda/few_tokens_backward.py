"""A weight's gradient from a few tokens. There is little to add up, so all the time goes into writing it."""

import torch
from torch import Tensor

from tilebook.cuda.launch import Launch, cdiv, planned
from tilebook.cuda.toolchain import tl, triton

from .ending import Strides

TOKENS = 16  # with many more, loading them for each tile costs more than cuBLAS loses
ROWS, COLUMNS = 64, 128


@triton.jit
def outer_kernel(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.float32, tokens: tl.tensor, strides: tl.tuple,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of out = scale * left.T @ right. `out` is contiguous."""
    left_strides, right_strides = strides
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.arange(0, TOKENS).to(tl.int64)[:, None]
    a = tl.load(left + token * left_strides[0] + row * left_strides[1], (token < tokens) & (row < HEIGHT), 0)
    b = tl.load(right + token * right_strides[0] + column * right_strides[1], (token < tokens) & (column < WIDTH), 0)
    tl.store(out + row[:, None] * WIDTH + column, scale * tl.dot(a.T, b), (row[:, None] < HEIGHT) & (column < WIDTH))


@planned
def plan_outer(tokens: int, shape: torch.Size, strides: tuple[Strides, Strides]) -> Launch:
    height, width = shape
    return Launch(
        outer_kernel, cdiv(height, ROWS) * cdiv(width, COLUMNS), tokens=tokens, strides=strides, HEIGHT=height,
        WIDTH=width, TOKENS=TOKENS, ROWS=ROWS, COLUMNS=COLUMNS,
    )  # fmt: skip


def outer_products(out: Tensor, grad: Tensor, x: Tensor, scale: float) -> bool:
    """out = scale * grad.T @ x. Returns False, with nothing written, where cuBLAS is better."""
    if len(x) > TOKENS or x.itemsize != 2 or not out.numel():  # tensor cores have no full fp32
        return False
    plan_outer(len(x), out.shape, (grad.stride(), x.stride()))(out, grad, x, float(scale))
    return True
