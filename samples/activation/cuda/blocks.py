"""Cuts tensors of one shape into blocks, in the order of memory. Their rows may lie apart, as in a packed tensor."""

from typing import Any

import torch

from tilebook.cuda import flat
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2
from tilebook.cuda.toolchain import tl, triton

Strides = tuple[int, ...]


@triton.jit
def this_block(height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's rows and columns, and which of them exist. ROWS is 1 only if the tensors are one long row."""
    if ROWS == 1:
        column, mask = flat.block(width, COLUMNS)
        return 0, column, mask
    else:
        across = (width - 1) // COLUMNS + 1
        # 64-bit offsets, or they would wrap past 2^31 elements.
        row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        return row, column, (row < height) & (column < width)


def over_rows(kernel: Any, shape: torch.Size, itemsize: int, *strides: Strides, **fixed: Any) -> Launch | None:
    """A launch that sees each tensor as rows, in the first one's order. None if their strides do not allow that."""
    axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=strides[0].__getitem__)
    width = height = 1
    while axes and all(stride[axes[0]] == width for stride in strides):
        width *= shape[axes.pop(0)]
    row_strides = tuple(stride[axes[0]] if axes else 0 for stride in strides)
    for axis in axes:
        if any(stride[axis] != height * step for stride, step in zip(strides, row_strides, strict=True)):
            return None
        height *= shape[axis]

    block = flat.block_for(height * width, itemsize)
    # A packed row such as 11,008 is no multiple of a block: narrower blocks of several rows waste less of the last.
    columns = block if height == 1 else min(next_power_of_2(width), block // 4)
    rows = block // columns
    programs = flat.programs_for(width, block) if height == 1 else cdiv(height, rows) * cdiv(width, columns)
    return Launch(
        kernel, programs, height=height, width=width, strides=row_strides, ROWS=rows, COLUMNS=columns, **fixed
    )
