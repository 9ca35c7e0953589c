"""Softmax in Triton. The aim at every width is to read each element from memory once and write it once.

A row that fits in registers is loaded once. A longer one is streamed twice, the second time out of the cache. When
there are too few long rows to occupy the GPU, each is split among several programs.

The kernels see a tensor as [batch, rows, width] with any strides. For an inner `dim`, "rows" are the axes after it:
neighbouring rows are then neighbours in memory, and a tile of several rows is as good to load as a piece of one.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.formulas import exp, reciprocal
from tilebook.cuda.launch import Launch, cdiv, gpu, index_type, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, let_next_kernel_start, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

# Maxima start here and not at -inf, so that a masked stretch gives exp(-inf - LOWEST) = 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
MASKED = tl.constexpr(-math.inf)

RESIDENT_ELEMENTS = 8192  # in a longer row, too few programs fit a multiprocessor to keep memory busy
FRINGED_FROM = 65  # the least width at which a body and a fringe beat single elements
SPLIT_BYTES = 65536  # below this, a second launch costs more than splitting saves
# All the rows under way must fit in the cache until their second pass. So the longer the row, the larger the program
# and the fewer on each multiprocessor: (row bytes up to, block bytes, warps, registers for a thread, load ahead).
STREAMING = [
    (32768, 8192, 8, None, 0),
    (65536, 16384, 16, 40, 0),
    (131072, 32768, 32, 32, 0),
    (math.inf, 65536, 32, None, 1),
]
SPLIT = 8192, 8, None, 1  # the same four for split rows
SIDE_BY_SIDE = 16384, 16, None, 1  # and for tiles of several rows


@triton.jit
def locate(
    out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple, tile: tl.tensor,
    ROWS: tl.constexpr, ALIGN: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's rows: pointers to each one's body in `out` and `x`, its length, and the offsets and mask of its fringe.

    With a width such as 50,257, rows start between 16-byte boundaries and would be moved one element at a time. So
    the body runs from the row's first boundary to its last, and the fringe is the few elements on either side.
    """
    rows, width = shape[1], shape[2]
    tiles = (rows - 1) // ROWS + 1
    batch = (tile // tiles).to(INDEX)
    row = (tile % tiles).to(INDEX) * ROWS + tl.arange(0, ROWS)
    start = batch * x_strides[0] + row * x_strides[1]
    if ALIGN == 1:
        out += batch * out_strides[0] + row * out_strides[1]
        return out[:, None], (x + start)[:, None], tl.where(row < rows, width, 0)[:, None], 0, False
    else:
        first, last = (start + ALIGN - 1) // ALIGN * ALIGN, (start + width) // ALIGN * ALIGN
        length = tl.where(row < rows, last - first, 0).to(tl.int32)
        # Its rows lie along axis 1, or Triton would lay it out like the body, with a copy in every thread.
        side = tl.arange(0, 2 * ALIGN)[:, None] - ALIGN
        fringe = tl.where(side < 0, first[None, :], last[None, :]) + side
        inside = (row < rows)[None, :] & (fringe >= start[None, :]) & (fringe < start[None, :] + width)
        return (out + first)[:, None], (x + first)[:, None], length[:, None], fringe, inside


@triton.jit
def resident_kernel(
    out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program holds ROWS whole rows in registers."""
    tile = tl.program_id(0)
    out_rows, x_rows, length, fringe, inside = locate(out, x, shape, out_strides, x_strides, tile, ROWS, ALIGN, INDEX)
    column = tl.arange(0, BLOCK).to(INDEX)[None, :]
    body = tl.load(x_rows + column * x_strides[2], column < length, MASKED).to(tl.float32)
    if ALIGN > 1:
        rest = tl.load(x + fringe, inside, MASKED).to(tl.float32)

    # EDIT: the formula.
    peak = tl.max(body, 1)
    if ALIGN > 1:
        peak = tl.maximum(peak, tl.max(rest, 0))
    body = exp(body - peak[:, None])
    total = tl.sum(body, 1)
    if ALIGN > 1:
        rest = exp(rest - peak[None, :])
        total += tl.sum(rest, 0)
        tl.store(out + fringe, rest / total[None, :], inside)
    tl.store(out_rows + column * out_strides[2], body * reciprocal(total)[:, None], column < length)


@triton.jit
def read(rows: tl.tensor, stride: tl.tensor, column: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr) -> tl.tensor:
    return tl.load(rows + column * stride, mask, MASKED, eviction_policy=EVICT)


@triton.jit
def merge(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """Sums of exponentials, each taken below its own maximum, as one sum below the row's maximum."""
    peak = tl.max(peaks, 1)
    return peak, tl.sum(totals * exp(peaks - peak[:, None]), 1)


@triton.jit
def streaming_kernel(
    out: tl.tensor, x: tl.tensor, partials: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    parts: tl.tensor, blocks: tl.tensor, PASS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ALIGN: tl.constexpr, GROUP: tl.constexpr, AHEAD: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program streams one of the `parts` of ROWS rows, `blocks` long: once to sum it, and once to write it.

    PASS is "both" for whole rows. Split rows take a launch for "sum" and one for "write", joined by `partials`.
    With AHEAD a block is loaded a turn early, for programs so large that no other shares their multiprocessor.
    """
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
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
            early = read(x_rows, x_strides[2], column, column < length, "evict_last")
        for i in range(blocks):
            at = column + (i + AHEAD) * BLOCK
            block = read(x_rows, x_strides[2], at, (at < length) & (i + AHEAD < blocks), "evict_last")
            if AHEAD:
                block, early = early, block
            groups = block.to(tl.float32).reshape(ROWS, BLOCK // GROUP, GROUP)
            raised = tl.maximum(peaks, tl.max(groups, 2))
            totals = totals * exp(peaks - raised) + tl.sum(exp(groups - raised[:, :, None]), 2)
            peaks = raised
        peak, total = merge(peaks, totals)
        if ALIGN > 1:
            higher = tl.maximum(peak, tl.max(rest, 0))
            total = total * exp(peak - higher) + tl.sum(exp(rest - higher[None, :]), 0)
            peak = higher

    if PASS != "both":
        partials += (tile.to(INDEX) * ROWS + tl.arange(0, ROWS)) * (2 * PARTS)
    if PASS == "sum":
        tl.store(partials + part, peak)
        tl.store(partials + PARTS + part, total)
    else:
        # Backwards, since the blocks read last are the likeliest to be in the cache still. Now they may leave it.
        column += (blocks - 1) * BLOCK
        if AHEAD:
            early = read(x_rows, x_strides[2], column, column < length, "evict_first")
        if PASS == "write":
            wait_for_previous_kernel(OVERLAP)
            each = tl.arange(0, PARTS)[None, :]
            slots = partials[:, None] + each
            peak, total = merge(tl.load(slots, each < parts, LOWEST), tl.load(slots + PARTS, each < parts, 0))
        if ALIGN > 1:
            tl.store(out + fringe, exp(rest - peak[None, :]) / total[None, :], inside)
        for i in range(blocks):
            at = column - (i + AHEAD) * BLOCK
            block = read(x_rows, x_strides[2], at, (at < length) & (i + AHEAD < blocks), "evict_first")
            if AHEAD:
                block, early, at = early, block, at + BLOCK
            y = exp(block.to(tl.float32) - peak[:, None]) * reciprocal(total)[:, None]
            tl.store(out_rows + at * out_strides[2], y, at < length, eviction_policy="evict_first")


def merged(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The one stride that steps through all these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


@planned
def plan(
    sizes: torch.Size, strides: tuple[int, ...], dim: int, itemsize: int, device: torch.device
) -> tuple[list[Launch], int]:
    """The launches for this layout, and how many partial results pass between them. No launches if the axes on one
    side of `dim` do not merge."""
    outer, width, inner = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
    before, after = merged(sizes[:dim], strides[:dim]), merged(sizes[dim + 1 :], strides[dim + 1 :])
    if before is None or after is None:
        return [], 0
    if inner == 1:
        shape, out_strides = (1, outer, width), (0, width, 1)
        x_strides = (0, before if outer > 1 else width, strides[dim])
    else:
        shape, out_strides, x_strides = (outer, inner, width), (width * inner, 1, inner), (before, after, strides[dim])
    vector, along_memory = 16 // itemsize, inner == 1 and strides[dim] == 1
    fringed = along_memory and x_strides == out_strides and width % 16 and FRINGED_FROM <= width < 2**30
    align = vector if fringed else 1
    rows = 1 if along_memory else min(next_power_of_2(shape[1]), 4 * vector)  # 64 bytes side by side
    extent = max(math.prod(shape), sum(size * stride for size, stride in zip(shape, x_strides, strict=True)))
    fixed = {"shape": shape, "out_strides": out_strides, "x_strides": x_strides, "ALIGN": align}
    fixed["INDEX"] = index_type(2 * extent)  # with room for the blocks that hang over the end

    block = next_power_of_2(width // align * align)
    if rows * block <= (RESIDENT_ELEMENTS if rows == 1 else 2 * RESIDENT_ELEMENTS):
        # A warp takes 32 elements for each thread. Short rows then need no shared memory to reduce.
        # Odd rows that one warp spans are loaded an element at a time, and more warps hide that better.
        elements, per_warp = (512, 256) if along_memory and width < 32 and width % 16 else (1024, 1024)
        rows = max(rows, min(elements // block, next_power_of_2(shape[1])))
        tiles, warps = shape[0] * cdiv(shape[1], rows), min(cdiv(rows * block, per_warp), 8)
        return [Launch(resident_kernel, tiles, ROWS=rows, BLOCK=block, num_warps=warps, **fixed)], 0

    tiles, multiprocessors = shape[0] * cdiv(shape[1], rows), gpu(device).multiprocessors
    split = tiles < multiprocessors and rows * width * itemsize > SPLIT_BYTES
    if split:
        block_bytes, warps, registers, ahead = SPLIT
    elif rows > 1:
        block_bytes, warps, registers, ahead = SIDE_BY_SIDE
    else:
        block_bytes, warps, registers, ahead = next(row[1:] for row in STREAMING if width * itemsize <= row[0])
    block = block_bytes // itemsize // rows
    blocks = cdiv(cdiv(width, block), 4 * multiprocessors // tiles if split else 1)
    parts, overlap = cdiv(width, blocks * block), split and can_overlap(device)
    stream = functools.partial(
        Launch, streaming_kernel, tiles * parts, parts=parts, blocks=blocks, ROWS=rows, BLOCK=block, AHEAD=ahead,
        GROUP=vector if along_memory else 1, PARTS=next_power_of_2(parts), OVERLAP=overlap, num_warps=warps,
        maxnreg=registers, **fixed,
    )  # fmt: skip
    if not split:
        return [stream(PASS="both", partials=None)], 0
    return [stream(PASS="sum"), stream(PASS="write", launch_pdl=overlap)], tiles * rows * 2 * next_power_of_2(parts)


def launch(out: Tensor, x: Tensor, dim: int) -> None:
    if x.dim() == 0:
        x = x.view(1)
    launches, partial_count = plan(x.shape, x.stride(), int(dim) % x.dim(), x.itemsize, x.device)
    if not launches:
        launch(out, x.contiguous(), dim)
    elif len(launches) == 1:
        launches[0](out, x)
    else:
        partials = scratch(x, 1, partial_count, torch.float32)
        for start in launches:
            start(out, x, partials)


if __name__ == "__main__":
    tilebook.main(__file__)
