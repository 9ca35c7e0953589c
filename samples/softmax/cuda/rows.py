"""A tensor as [batch, rows, width] with any strides, where softmax runs along the width.

For an inner `dim`, the rows are the axes after it. Neighbouring rows are then neighbours in memory, and a tile of
several rows is as good to load as a piece of one.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch

from tilebook.cuda.launch import Launch, cdiv, index_type, next_power_of_2
from tilebook.cuda.toolchain import tl, triton

MASKED = tl.constexpr(-math.inf)
# Running maxima start here and not at -inf, so that a masked stretch gives exp(-inf - LOWEST) = 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)

RESIDENT_ELEMENTS = 8192  # in a longer row, too few programs fit a multiprocessor to keep memory busy
# Triton notices only multiples of 16. A kernel that is compiled for one of these widths loads 8 or 16 bytes at once.
NARROW = {width for width in range(4, 64, 4) if width % 16}
BUSY = 128  # about so many programs occupy a GPU


@triton.jit
def tile_rows(shape: tl.tuple, tile: tl.tensor, ROWS: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """A tile's place in the batch, and its rows."""
    tiles = (shape[1] - 1) // ROWS + 1
    batch = tl.where(shape[0] == 1, 0, tile // tiles)  # Triton compiles apart for a 1, and drops the division
    return batch.to(INDEX), (tile - batch * tiles).to(INDEX) * ROWS + tl.arange(0, ROWS)


class Rows(NamedTuple):
    shape: tuple[int, int, int]
    out_strides: tuple[int, int, int]
    x_strides: tuple[int, int, int]
    itemsize: int

    @property
    def along_memory(self) -> bool:
        return self.out_strides[2] == self.x_strides[2] == 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def side_by_side(self, tile_bytes: int) -> int:
        """The rows in a tile that loads so many bytes from neighbouring rows."""
        return 1 if self.along_memory else min(next_power_of_2(self.shape[1]), tile_bytes // self.itemsize)

    def tiles(self, height: int) -> int:
        return self.shape[0] * cdiv(self.shape[1], height)

    def block(self, align: int) -> int:
        return next_power_of_2(self.shape[2] // align * align)

    def fit_registers(self, align: int = 1) -> bool:
        if self.along_memory:
            return self.block(align) <= RESIDENT_ELEMENTS * (2 if self.shape[1] <= BUSY else 1)
        return self.block(1) * min(next_power_of_2(self.shape[1]), 16) <= 2 * RESIDENT_ELEMENTS

    def launch(self, kernel: Any, programs: int, **fixed: Any) -> Launch:
        extent = sum(size * stride for size, stride in zip(self.shape, self.x_strides, strict=True))
        index = index_type(2 * max(self.size, extent))  # with room for the blocks that hang over the end
        layout = {"shape": self.shape, "out_strides": self.out_strides, "x_strides": self.x_strides}
        if self.along_memory and self.shape[2] in NARROW and self.x_strides == self.out_strides:
            width = tl.constexpr(self.shape[2])
            layout = {"shape": (*self.shape[:2], width), "out_strides": (0, width, 1), "x_strides": (0, width, 1)}
        return Launch(kernel, programs, INDEX=index, **layout, **fixed)

    def in_registers(self, kernel: Any, align: int = 1, **fixed: Any) -> Launch:
        """For a kernel in which a program holds whole rows."""
        (_, rows, width), block = self.shape, self.block(align)
        if not self.along_memory:
            height = min(max(self.side_by_side(64), 8192 // block), self.side_by_side(256), 16384 // block)
            while self.tiles(height) < BUSY and height * self.itemsize > 32:
                height //= 2
            # Warps are slow to combine many rows, above all where a thread holds a piece of several.
            per_thread = 64 if rows % 16 == 0 and self.size >= 2**21 else 32 if self.size >= 2**19 else 8
            warps = cdiv(height * block, 32 * per_thread)
        elif self.size < 2**18 and block <= 256 and align == 1:  # all latency, and one warp reduces soonest
            height, warps = min(max(128 // block, 1), next_power_of_2(rows)), 1
        elif self.size < 2**21 or (width < 32 and width % 4):  # still short, so spread the work over many threads
            height, warps = max((512 if width < 64 else 1024) // block, 1), max(block // 1024, 8 if block > 2048 else 4)
        elif block <= 1024:
            height, warps = 1024 // block, 2 if self.size < 2**23 and width % 16 == 0 else 1
        else:
            height, warps = 1, 4 if width <= 4096 else 8
        if align > 1:  # a warp is slow on the fringes of many rows
            warps = max(warps, height // 4)
        return self.launch(kernel, self.tiles(height), ROWS=height, BLOCK=block, num_warps=min(warps, 16), **fixed)


def merged(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The one stride that steps through all these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def rows_of(sizes: torch.Size, strides: tuple[int, ...], dim: int, itemsize: int) -> Rows | None:
    """None if the axes on one side of `dim` do not merge. The output is contiguous."""
    outer, width, inner = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
    before, after = merged(sizes[:dim], strides[:dim]), merged(sizes[dim + 1 :], strides[dim + 1 :])
    if before is None or after is None:
        return None
    if inner == 1:
        return Rows((1, outer, width), (0, width, 1), (0, before if outer > 1 else width, strides[dim]), itemsize)
    return Rows((outer, inner, width), (width * inner, 1, inner), (before, after, strides[dim]), itemsize)
