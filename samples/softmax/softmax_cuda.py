"""Softmax in Triton: y = exp(x - max(x)) / sum(exp(x - max(x))), along one axis.

A program takes a few rows and walks along them three times: for the maximum, for the sum, and to write. The second and
third walks mostly read from the cache. cuda/forward.py reads a row once where it can, and copies no input.
"""

import math

from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.toolchain import tl, triton

TILE = 4096  # the elements that a program holds at once
MASKED = tl.constexpr(-math.inf)  # what lies past a row's end: it is no maximum, and adds nothing to the sum


@triton.jit
def softmax_kernel(
    out: tl.tensor, x: tl.tensor, rows: tl.tensor, width: tl.int64, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # 32 bits would wrap past 2^31 elements
    lane = tl.arange(0, BLOCK)[None, :]

    # Each lane keeps a maximum, and then a sum, of its own. So the threads meet only once after each walk.
    peaks = tl.full((ROWS, BLOCK), MASKED, tl.float32)
    for start in range(0, width, BLOCK):
        at, mask = row * width + start + lane, (row < rows) & (start + lane < width)
        peaks = tl.maximum(peaks, read(x + at, mask, MASKED))
    peak = tl.max(peaks, 1, keep_dims=True)

    totals = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        at, mask = row * width + start + lane, (row < rows) & (start + lane < width)
        totals += tl.exp(read(x + at, mask, MASKED) - peak)
    total = tl.sum(totals, 1, keep_dims=True)

    for start in range(0, width, BLOCK):
        at, mask = row * width + start + lane, (row < rows) & (start + lane < width)
        tl.store(out + at, tl.exp(read(x + at, mask) - peak) / total, mask)  # EDIT: the formula.


def launch(out: Tensor, x: Tensor, dim: int) -> None:
    """The kernel takes contiguous rows, so any other axis is moved to the end by a copy, and back by another."""
    out, x = out.movedim(dim, -1), x.movedim(dim, -1).contiguous()
    y = out if out.is_contiguous() else x.new_empty(x.shape)
    width = x.shape[-1] if x.dim() else 1
    rows, block = x.numel() // width, min(triton.next_power_of_2(width), TILE)
    height = TILE // block
    softmax_kernel[(triton.cdiv(rows, height),)](y, x, rows, width, ROWS=height, BLOCK=block)
    if y is not out:
        out.copy_(y)


if __name__ == "__main__":
    tilebook.main(__file__)
