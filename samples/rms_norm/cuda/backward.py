"""RMSNorm's gradients in Triton, in one pass over x and the output's gradient g.

With n = x / rms:  grad_x = (g * weight - n * mean(g * weight * n)) / rms,  and grad_weight is g * n summed over rows.
Each program takes a strip of rows and keeps that sum in registers. A second launch adds up the strips.
"""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2, planned, scratch
from tilebook.cuda.sums import sum_into
from tilebook.cuda.toolchain import tl, triton

from .long_rows import left_fp32, means_kernel, rescaling

LONGEST = 8192  # a longer row does not fit in registers


@triton.jit
def rms_norm_backward_kernel(
    grad_x: tl.tensor, sums: tl.tensor, grad_out: tl.tensor, x: tl.tensor, weight: tl.tensor, known: tl.tensor,
    eps: tl.float32, rows: tl.tensor, strips: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Either result may be None. A row longer than BLOCK is shared among programs, and its two means are `known`."""
    strip, column = tl.program_id(0) % strips, tl.arange(0, BLOCK)[None, :]
    if known is not None:
        column += tl.program_id(0) // strips * BLOCK
    # A copy for each row, or Triton lays the whole tile out like one row, and moves it back through shared memory.
    weights = read((weight + column).broadcast_to(ROWS, BLOCK), column < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in tl.range(strip, tl.cdiv(rows, ROWS), strips, num_stages=STAGES):  # loads run STAGES - 1 turns ahead
        row = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, present = row * WIDTH + column, row < rows
        mask = present & (column < WIDTH)
        value, grad = read(x + at, mask), read(grad_out + at, mask)
        if known is None:
            square = tl.where(present, tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps, 1.0)
            scale = tl.rsqrt(square)
            if left_fp32(square, x):
                factor = rescaling(square)
                square = tl.sum((value * factor) * (value * factor), 1, keep_dims=True) / WIDTH + eps * factor * factor
                scale = tl.where(present, tl.rsqrt(square) * factor, 0.0)
            along = tl.sum(grad * weights * (value * scale), 1, keep_dims=True) / WIDTH
        else:
            scale, along = tl.load(known + 2 * row, present, 0), tl.load(known + 2 * row + 1, present, 0)
        # EDIT: the formulas.
        normed = value * scale
        total += grad * normed
        if grad_x is not None:
            tl.store(grad_x + at, (grad * weights - normed * along) * scale, mask)
    if sums is not None:
        tl.store(sums + strip.to(tl.int64) * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


@planned
def plan(rows: int, width: int, itemsize: int, device: torch.device) -> tuple[Launch, int, Launch | None]:
    """The launch, its number of strips, and the launch that comes first for long rows."""
    block = next_power_of_2(width) if width <= LONGEST else 2048
    height = min(max(1024 // block, 1), next_power_of_2(rows))
    warps = cdiv(height * block, 1024)
    strips = min(cdiv(rows, height), cdiv(gpu(device).multiprocessors * 8 // warps, cdiv(width, block)))
    stages = min(4 if warps == 8 else 3, 1 + gpu(device).shared_memory * warps // 9 // (2 * height * block * itemsize))
    start = Launch(
        rms_norm_backward_kernel, strips * cdiv(width, block), rows=rows, strips=strips, WIDTH=width, ROWS=height,
        BLOCK=block, STAGES=stages, num_warps=warps,
    )  # fmt: skip
    first = Launch(means_kernel, rows, WIDTH=width, BLOCK=4096, num_warps=16) if width > LONGEST else None
    return start, strips, first


def launch(
    grad_x: Tensor | None, grad_weight: Tensor | None, grad_out: Tensor, x: Tensor, weight: Tensor, eps: float
) -> None:
    width = weight.numel()
    rows, inputs = x.numel() // width, (grad_out.contiguous(), x.contiguous(), weight.contiguous())
    start, strips, first = plan(rows, width, x.itemsize, x.device)
    known = None
    if first:
        known = scratch(x, rows, 2, torch.float32)
        first(known, *inputs, float(eps))
    sums = None if grad_weight is None else scratch(x, strips, width, torch.float32)
    start(grad_x, sums, *inputs, known, float(eps))
    if grad_weight is not None and sums is not None:
        sum_into(grad_weight, sums)


if __name__ == "__main__":
    tilebook.main(__file__)
