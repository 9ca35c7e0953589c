"""Softmax's gradient in Triton: grad_x = y * (g - sum(y * g)), where g is the output's gradient.

y is computed again from x. That reads as many bytes as loading y would, and y keeps all of fp32's digits.
"""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.launch import laid_out_like, planned, scratch
from tilebook.cuda.toolchain import tl, triton

from .long_rows_backward import plan_long
from .odd_rows import alignment, odd_rows_backward_kernel
from .rows import MASKED, rows_of, tile_rows
from .streaming import Plan


@triton.jit
def softmax_backward_kernel(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program holds ROWS whole rows in registers. The three tensors have one layout."""
    batch, row = tile_rows(shape, tl.program_id(0), ROWS, INDEX)
    row, column = row[:, None], tl.arange(0, BLOCK).to(INDEX)[None, :]
    at, mask = batch * x_strides[0] + row * x_strides[1] + column * x_strides[2], (row < shape[1]) & (column < shape[2])
    grad, value = read(grad_out + at, mask), read(x + at, mask, MASKED)
    # EDIT: the formula.
    power = exp(value - tl.max(value, 1, keep_dims=True))
    y = power * reciprocal(tl.sum(power, 1, keep_dims=True))
    tl.store(grad_x + at, y * (grad - tl.sum(y * grad, 1, keep_dims=True)), mask)


@planned
def plan(sizes: torch.Size, strides: tuple[int, ...], dim: int, itemsize: int, device: torch.device) -> Plan:
    rows = rows_of(sizes, strides, dim, itemsize)
    assert rows  # a contiguous tensor's axes merge
    align = alignment(rows)
    if not rows.fit_registers(align):
        return plan_long(rows, align, device)
    if align > 1:
        return [rows.in_registers(odd_rows_backward_kernel, align, ALIGN=align)], 0
    return [rows.in_registers(softmax_backward_kernel)], 0


def launch(grad_x: Tensor, grad_out: Tensor, x: Tensor, dim: int) -> None:
    if x.dim() == 0:
        grad_x, grad_out, x = grad_x.view(1), grad_out.view(1), x.view(1)
    launches, partial_count = plan(x.shape, grad_x.stride(), int(dim) % x.dim(), x.itemsize, x.device)
    tensors = [grad_x, laid_out_like(grad_x, grad_out), laid_out_like(grad_x, x)]
    if partial_count:
        tensors.append(scratch(x, 1, partial_count, torch.float32))
    for start in launches:
        start(*tensors)


if __name__ == "__main__":
    tilebook.main(__file__)
