"""Softmax's gradient in Triton: grad_x = y * (g - sum(y * g)), where g is the output's gradient.

y is computed again from x. That reads as many bytes as loading y would, and y keeps all of fp32's digits.
"""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.launch import Launch, laid_out_like, planned
from tilebook.cuda.toolchain import tl, triton

from .rows_cuda import LOWEST, MASKED, rows_of, tile_rows


@triton.jit
def read_both(grad_out: tl.tensor, x: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return read(grad_out + at, mask), read(x + at, mask, MASKED)


@triton.jit
def softmax_backward_kernel(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program holds ROWS whole rows in registers. The three tensors have one layout."""
    batch, row = tile_rows(shape, tl.program_id(0), ROWS, INDEX)
    row, column = row[:, None], tl.arange(0, BLOCK).to(INDEX)[None, :]
    at, mask = batch * x_strides[0] + row * x_strides[1] + column * x_strides[2], (row < shape[1]) & (column < shape[2])
    grad, value = read_both(grad_out, x, at, mask)
    # EDIT: the formula.
    power = exp(value - tl.max(value, 1, keep_dims=True))
    y = power * reciprocal(tl.sum(power, 1, keep_dims=True))
    tl.store(grad_x + at, y * (grad - tl.sum(y * grad, 1, keep_dims=True)), mask)


@triton.jit
def long_rows_backward_kernel(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Two passes. The first keeps a running maximum, and two sums below it, for each GROUP that one thread holds."""
    batch, row = tile_rows(shape, tl.program_id(0), ROWS, INDEX)
    starts, lane = batch * x_strides[0] + row[:, None] * x_strides[1], tl.arange(0, BLOCK).to(INDEX)[None, :]
    length, blocks = tl.where(row < shape[1], shape[2], 0)[:, None], tl.cdiv(shape[2], BLOCK)
    peaks = tl.full((ROWS, BLOCK // GROUP), LOWEST, tl.float32)
    totals, products = tl.zeros_like(peaks), tl.zeros_like(peaks)
    for block in range(blocks):
        column = tl.cast(block, INDEX) * BLOCK + lane
        grad, value = read_both(grad_out, x, starts + column * x_strides[2], column < length)
        groups = value.reshape(ROWS, BLOCK // GROUP, GROUP)
        raised = tl.maximum(peaks, tl.max(groups, 2))
        power, decay = exp(groups - raised[:, :, None]), exp(peaks - raised)
        totals = totals * decay + tl.sum(power, 2)
        products = products * decay + tl.sum(power * grad.reshape(ROWS, BLOCK // GROUP, GROUP), 2)
        peaks = raised
    peak = tl.max(peaks, 1, keep_dims=True)
    scale = reciprocal(tl.sum(totals * exp(peaks - peak), 1, keep_dims=True))
    mean = tl.sum(products * exp(peaks - peak), 1, keep_dims=True) * scale
    for block in range(blocks):  # backwards, since the blocks read last are the likeliest to be in the cache still
        column = tl.cast(blocks - 1 - block, INDEX) * BLOCK + lane
        at = starts + column * x_strides[2]
        grad, value = read_both(grad_out, x, at, column < length)
        tl.store(grad_x + at, exp(value - peak) * scale * (grad - mean), column < length, eviction_policy="evict_first")


@planned
def plan(sizes: torch.Size, strides: tuple[int, ...], dim: int, itemsize: int) -> Launch:
    rows = rows_of(sizes, strides, dim, itemsize)
    assert rows  # a contiguous tensor's axes merge
    if rows.fit_registers():
        return rows.in_registers(softmax_backward_kernel)
    height, vectors = rows.side_by_side(64), rows.along_memory and rows.shape[2] % 16 == 0
    elements = 16384 if vectors and rows.shape[2] >= 32768 else 8192
    return rows.launch(
        long_rows_backward_kernel, rows.tiles(height), ROWS=height, BLOCK=elements // height,
        GROUP=16 // itemsize if vectors else 1, num_warps=32,
    )  # fmt: skip


def launch(grad_x: Tensor, grad_out: Tensor, x: Tensor, dim: int) -> None:
    if x.dim() == 0:
        grad_x, grad_out, x = grad_x.view(1), grad_out.view(1), x.view(1)
    start = plan(x.shape, grad_x.stride(), int(dim) % x.dim(), x.itemsize)
    start(grad_x, laid_out_like(grad_x, grad_out), laid_out_like(grad_x, x))


if __name__ == "__main__":
    tilebook.main(__file__)
