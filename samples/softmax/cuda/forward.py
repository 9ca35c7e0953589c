"""Softmax with a few whole rows in each program's registers, so that each element is read and written once.

rows.py shows a tensor of any layout as rows. Two kinds of row have faster kernels of their own: those that start
between 16-byte boundaries (odd_rows.py), and those too long for registers (long_rows.py).
"""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.launch import planned, scratch
from tilebook.cuda.toolchain import tl, triton

from .long_rows import plan_long
from .odd_rows import alignment, odd_rows_kernel
from .rows import MASKED, rows_of, tile_rows
from .streaming import Plan


@triton.jit
def resident_kernel(
    out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    batch, row = tile_rows(shape, tl.program_id(0), ROWS, INDEX)
    row, column = row[:, None], tl.arange(0, BLOCK).to(INDEX)[None, :]
    mask = (row < shape[1]) & (column < shape[2])
    value = read(x + batch * x_strides[0] + row * x_strides[1] + column * x_strides[2], mask, MASKED)
    # EDIT: the formula.
    power = exp(value - tl.max(value, 1, keep_dims=True))
    y = power * reciprocal(tl.sum(power, 1, keep_dims=True))
    tl.store(out + batch * out_strides[0] + row * out_strides[1] + column * out_strides[2], y, mask)


@planned
def plan(sizes: torch.Size, strides: tuple[int, ...], dim: int, itemsize: int, device: torch.device) -> Plan:
    """It has no launches if this layout cannot be read in place."""
    rows = rows_of(sizes, strides, dim, itemsize)
    if rows is None:
        return [], 0
    align = alignment(rows)
    if not rows.fit_registers(align):
        return plan_long(rows, align, device)
    if align > 1:
        return [rows.in_registers(odd_rows_kernel, align, ALIGN=align)], 0
    return [rows.in_registers(resident_kernel)], 0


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
