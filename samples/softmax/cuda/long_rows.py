"""Rows too long for registers. They are streamed twice, the second time out of the cache.

When there are too few to occupy the GPU, each is split among several programs.
"""

import math

import torch

from tilebook.cuda.arithmetic import exp, reciprocal
from tilebook.cuda.overlap import let_next_kernel_start, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

from .odd_rows import locate
from .rows import LOWEST, MASKED, Rows
from .streaming import Plan, share_of, streamed, tile_and_part

# All the rows under way must fit in the cache until their second pass. So the longer the row, the larger the program
# and the fewer on each multiprocessor: (row bytes up to, block bytes, warps, registers for a thread, load ahead).
STREAMING = [
    (24576, 8192, 8, None, 0),
    (114688, 16384, 16, 40, 0),
    (196608, 32768, 32, 32, 0),
    (math.inf, 65536, 32, None, 1),
]
SPLIT = 8192, 8, None, 1  # the same four for split rows
SIDE_BY_SIDE = 16384, 16, None, 1  # and for tiles of several rows


@triton.jit
def read(rows: tl.tensor, stride: tl.tensor, column: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr) -> tl.tensor:
    return tl.load(rows + column * stride, mask, MASKED, eviction_policy=EVICT)


@triton.jit
def merge(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """Sums of exponentials, each taken below its own maximum, as one sum below the row's maximum."""
    if peaks.shape[0] == 1:  # as scalars, or Triton may lay out all that follows like the tensor that they came from
        peak = tl.max(peaks)
        return peak, tl.sum(totals * exp(peaks - peak))
    else:
        peak = tl.max(peaks, 1, keep_dims=True)
        return peak, tl.sum(totals * exp(peaks - peak), 1, keep_dims=True)


@triton.jit
def streaming_kernel(
    out: tl.tensor, x: tl.tensor, partials: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    parts: tl.tensor, blocks: tl.tensor, PASS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ALIGN: tl.constexpr, GROUP: tl.constexpr, AHEAD: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
    KEEP: tl.constexpr, DROP: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program streams one of the `parts` of ROWS rows, `blocks` long: once to sum it, and once to write it.

    PASS is "both" for whole rows. Split rows take a launch for "sum" and one for "write", joined by `partials`.
    With AHEAD a block is loaded a turn early, for programs so large that no other shares their multiprocessor.
    """
    tile, part = tile_and_part(parts, ROWS)
    out_rows, x_rows, length, fringe, inside = locate(out, x, shape, out_strides, x_strides, tile, ROWS, ALIGN, INDEX)
    column = part.to(INDEX) * blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    if ALIGN > 1:
        inside &= part == 0
        rest = tl.load(x + fringe, inside, MASKED).to(tl.float32)

    if PASS != "write":
        let_next_kernel_start(OVERLAP)
        # A running maximum and sum for each GROUP of elements that one thread holds: no thread waits for another.
        peaks = tl.full((ROWS, BLOCK // GROUP), LOWEST, tl.float32)
        totals = tl.zeros((ROWS, BLOCK // GROUP), tl.float32)
        if AHEAD:
            early = read(x_rows, x_strides[2], column, column < length, KEEP)
        for i in range(blocks):
            at = column + (i + AHEAD) * BLOCK
            block = read(x_rows, x_strides[2], at, (at < length) & (i + AHEAD < blocks), KEEP)
            if AHEAD:
                block, early = early, block
            groups = block.to(tl.float32).reshape(ROWS, BLOCK // GROUP, GROUP)
            raised = tl.maximum(peaks, tl.max(groups, 2))
            totals = totals * exp(peaks - raised) + tl.sum(exp(groups - raised[:, :, None]), 2)
            peaks = raised
        peak, total = merge(peaks, totals)
        if ALIGN > 1:
            higher = tl.maximum(peak, tl.max(rest))
            total = total * exp(peak - higher) + tl.sum(exp(rest - higher))
            peak = higher

    if PASS != "both":
        partials += (tile.to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]) * (2 * PARTS)
    if PASS == "sum":
        tl.store(partials + part, peak)
        tl.store(partials + PARTS + part, total)
    else:
        # Backwards, since the blocks read last are the likeliest to be in the cache still. They may then leave it.
        column += (blocks - 1) * BLOCK
        if AHEAD:
            early = read(x_rows, x_strides[2], column, column < length, DROP)
        if PASS == "write":
            wait_for_previous_kernel(OVERLAP)
            each = tl.arange(0, PARTS)[None, :]
            slots = partials + each
            peak, total = merge(tl.load(slots, each < parts, LOWEST), tl.load(slots + PARTS, each < parts, 0))
        if ALIGN > 1:
            tl.store(out + fringe, exp(rest - peak) * reciprocal(total), inside)
        for i in range(blocks):
            at = column - (i + AHEAD) * BLOCK
            block = read(x_rows, x_strides[2], at, (at < length) & (i + AHEAD < blocks), DROP)
            if AHEAD:
                block, early, at = early, block, at + BLOCK
            y = exp(block.to(tl.float32) - peak) * reciprocal(total)
            tl.store(out_rows + at * out_strides[2], y, at < length, eviction_policy=DROP)


def plan_long(rows: Rows, align: int, device: torch.device) -> Plan:
    share = share_of(rows, device)
    by_length = next(row[1:] for row in STREAMING if rows.shape[2] * rows.itemsize <= row[0])
    block_bytes, warps, registers, ahead = (by_length if rows.along_memory else SIDE_BY_SIDE) if share.whole else SPLIT
    return streamed(
        streaming_kernel, rows, share, block_bytes // rows.itemsize, 2, device, ALIGN=align, AHEAD=ahead,
        num_warps=warps, maxnreg=registers,
    )  # fmt: skip
