"""The gradient of rows too long for registers: one pass for the sums, and one to write. Few rows are split."""

import functools

import torch

from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2
from tilebook.cuda.toolchain import tl, triton

from .rows_cuda import LOWEST, MASKED, Rows, tile_rows


@triton.jit
def merge(peaks: tl.tensor, totals: tl.tensor, products: tl.tensor) -> tl.tuple:
    """Sums of e and of e * grad, where each e is an exponential below its own maximum, as sums below the row's."""
    # One row gives scalars, or Triton may lay out all that follows like the tensor that they came from.
    AXIS: tl.constexpr = None if peaks.shape[0] == 1 else 1
    KEEP: tl.constexpr = peaks.shape[0] > 1
    peak = tl.max(peaks, AXIS, keep_dims=KEEP)
    decay = exp(peaks - peak)
    return peak, tl.sum(totals * decay, AXIS, keep_dims=KEEP), tl.sum(products * decay, AXIS, keep_dims=KEEP)


@triton.jit
def long_rows_backward_kernel(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, partials: tl.tensor, shape: tl.tuple, out_strides: tl.tuple,
    x_strides: tl.tuple, parts: tl.tensor, blocks: tl.tensor, PASS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, PARTS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one of the `parts` of ROWS rows, `blocks` long. PASS is as in long_rows_cuda.py."""
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    batch, row = tile_rows(shape, tile, ROWS, INDEX)
    starts, length = batch * x_strides[0] + row[:, None] * x_strides[1], tl.where(row < shape[1], shape[2], 0)[:, None]
    first = part.to(INDEX) * blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    if PASS != "both":
        partials += (tile.to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]) * (3 * PARTS)

    if PASS == "write":
        slots, used = partials + tl.arange(0, PARTS)[None, :], tl.arange(0, PARTS)[None, :] < parts
        peaks, totals, products = read(slots, used, LOWEST), read(slots + PARTS, used), read(slots + 2 * PARTS, used)
    else:  # a running maximum and two sums for each GROUP of elements that one thread holds
        peaks = tl.full((ROWS, BLOCK // GROUP), LOWEST, tl.float32)
        totals, products = tl.zeros_like(peaks), tl.zeros_like(peaks)
        for block in range(blocks):
            column = first + tl.cast(block, INDEX) * BLOCK
            at, mask = starts + column * x_strides[2], column < length
            groups = read(x + at, mask, MASKED).reshape(ROWS, BLOCK // GROUP, GROUP)
            grads = read(grad_out + at, mask).reshape(ROWS, BLOCK // GROUP, GROUP)
            raised = tl.maximum(peaks, tl.max(groups, 2))
            power, decay = exp(groups - raised[:, :, None]), exp(peaks - raised)
            totals, products = totals * decay + tl.sum(power, 2), products * decay + tl.sum(power * grads, 2)
            peaks = raised
    peak, total, product = merge(peaks, totals, products)

    if PASS == "sum":
        tl.store(partials + part, peak)
        tl.store(partials + PARTS + part, total)
        tl.store(partials + 2 * PARTS + part, product)
    else:
        scale = reciprocal(total)
        for block in range(blocks):  # backwards, since the blocks read last are the likeliest to be in the cache still
            column = first + tl.cast(blocks - 1 - block, INDEX) * BLOCK
            at, mask = starts + column * x_strides[2], column < length
            grad, y = read(grad_out + at, mask), exp(read(x + at, mask, MASKED) - peak) * scale
            tl.store(grad_x + at, y * (grad - product * scale), mask, eviction_policy="evict_first")


def plan_long(rows: Rows, device: torch.device) -> tuple[list[Launch], int]:
    """One launch, or two and the number of partial results that pass between them."""
    height, width, multiprocessors = rows.side_by_side(64), rows.shape[2], gpu(device).multiprocessors
    tiles, vectors = rows.tiles(height), rows.along_memory and width % 16 == 0
    if 2 * tiles < multiprocessors:
        block, warps, most_parts = 4096 // height, 8, min(4 * multiprocessors // tiles, max(2048 // height, 64))
    else:
        block, warps, most_parts = (16384 if vectors and width >= 32768 else 8192) // height, 32, 1
    blocks = cdiv(cdiv(width, block), most_parts)
    parts = cdiv(width, blocks * block)
    stream = functools.partial(
        rows.launch, long_rows_backward_kernel, tiles * parts, parts=parts, blocks=blocks, ROWS=height, BLOCK=block,
        GROUP=16 // rows.itemsize if vectors else 1, PARTS=next_power_of_2(parts), num_warps=warps,
        maxnreg=64,  # left to itself the compiler saves registers, by making each load wait for the one before
    )  # fmt: skip
    if parts == 1:
        return [stream(PASS="both", partials=None)], 0
    return [stream(PASS="sum"), stream(PASS="write")], tiles * height * 3 * next_power_of_2(parts)
