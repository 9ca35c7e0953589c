"""The gradient of rows too long for registers: one pass for the sums, and one to write. Few rows are split."""

import math

import torch

from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.overlap import let_next_kernel_start, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

from .long_rows import merge
from .odd_rows import locate
from .rows import LOWEST, MASKED, Rows
from .streaming import Plan, share_of, streamed, tile_and_part

# The rows under way should stay in the cache until their second pass, so a longer row takes a larger program:
# (row bytes up to, block bytes, warps).
STREAMING = [(24576, 8192, 8), (57344, 8192, 16), (114688, 16384, 16), (math.inf, 65536, 32)]


@triton.jit
def read_both(x: tl.tensor, grad: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr) -> tl.tuple:
    values = tl.load(x, mask, MASKED, eviction_policy=EVICT)
    return values.to(tl.float32), tl.load(grad, mask, 0, eviction_policy=EVICT).to(tl.float32)


@triton.jit
def long_rows_backward_kernel(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, partials: tl.tensor, shape: tl.tuple, out_strides: tl.tuple,
    x_strides: tl.tuple, parts: tl.tensor, blocks: tl.tensor, PASS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, GROUP: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
    KEEP: tl.constexpr, DROP: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one of the `parts` of ROWS rows, `blocks` long. PASS is as in long_rows.py."""
    tile, part = tile_and_part(parts, ROWS)
    out_rows, x_rows, length, fringe, inside = locate(grad_x, x, shape, x_strides, x_strides, tile, ROWS, ALIGN, INDEX)
    grad_rows = locate(grad_out, x, shape, x_strides, x_strides, tile, ROWS, ALIGN, INDEX)[0]
    first = part.to(INDEX) * blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    if ALIGN > 1:
        inside &= part == 0
        rest, rest_grad = read(x + fringe, inside, MASKED), read(grad_out + fringe, inside)
    if PASS != "both":
        partials += (tile.to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]) * (3 * PARTS)

    if PASS == "write":
        wait_for_previous_kernel(OVERLAP)
        slots, used = partials + tl.arange(0, PARTS)[None, :], tl.arange(0, PARTS)[None, :] < parts
        peaks, totals, products = read(slots, used, LOWEST), read(slots + PARTS, used), read(slots + 2 * PARTS, used)
    else:  # a running maximum and two sums for each GROUP of elements that one thread holds
        let_next_kernel_start(OVERLAP)
        peaks = tl.full((ROWS, BLOCK // GROUP), LOWEST, tl.float32)
        totals, products = tl.zeros_like(peaks), tl.zeros_like(peaks)
        for block in range(blocks):
            column = first + tl.cast(block, INDEX) * BLOCK
            at, mask = column * x_strides[2], column < length
            values, grads = read_both(x_rows + at, grad_rows + at, mask, KEEP)
            groups, grads = values.reshape(ROWS, BLOCK // GROUP, GROUP), grads.reshape(ROWS, BLOCK // GROUP, GROUP)
            raised = tl.maximum(peaks, tl.max(groups, 2))
            power, decay = exp(groups - raised[:, :, None]), exp(peaks - raised)
            totals, products = totals * decay + tl.sum(power, 2), products * decay + tl.sum(power * grads, 2)
            peaks = raised
    peak, total = merge(peaks, totals)
    _, product = merge(peaks, products)  # the compiler shares the maximum and the exponentials
    if ALIGN > 1 and PASS != "write":
        higher = tl.maximum(peak, tl.max(rest))
        rest_power, drop = exp(rest - higher), exp(peak - higher)
        total, product = total * drop + tl.sum(rest_power), product * drop + tl.sum(rest_power * rest_grad)
        peak = higher

    if PASS == "sum":
        tl.store(partials + part, peak)
        tl.store(partials + PARTS + part, total)
        tl.store(partials + 2 * PARTS + part, product)
    else:
        scale = reciprocal(total)
        if ALIGN > 1:
            tl.store(grad_x + fringe, exp(rest - peak) * scale * (rest_grad - product * scale), inside)
        for block in range(blocks):  # backwards, since the blocks read last are the likeliest to be in the cache still
            column = first + tl.cast(blocks - 1 - block, INDEX) * BLOCK
            at, mask = column * x_strides[2], column < length
            value, grad = read_both(x_rows + at, grad_rows + at, mask, DROP)
            y = exp(value - peak) * scale
            tl.store(out_rows + at, y * (grad - product * scale), mask, eviction_policy=DROP)


def plan_long(rows: Rows, align: int, device: torch.device) -> Plan:
    share = share_of(rows, device)
    if not share.whole:
        elements, warps = 4096 if rows.along_memory else 2048, 8
    elif rows.along_memory:
        _, block_bytes, warps = next(row for row in STREAMING if rows.shape[2] * rows.itemsize <= row[0])
        elements = block_bytes // rows.itemsize
    else:
        elements, warps = 8192, 32
    # Left to itself the compiler saves registers, by making each load wait for the one before.
    return streamed(
        long_rows_backward_kernel, rows, share, elements, 3, device, ALIGN=align, num_warps=warps, maxnreg=64
    )
