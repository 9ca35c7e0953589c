"""RMSNorm in Triton: y = x / sqrt(mean(x²) + eps) * weight, over the last axis.

A program takes a few rows and walks along them twice: to sum their squares, and to write. The second walk mostly reads
from the cache. cuda/forward.py reads a row once where it can, and stays in fp32.
"""

from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.toolchain import tl, triton

TILE = 2048  # the elements that a program holds at once


@triton.jit
def rms_norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.float64, rows: tl.tensor, width: tl.int64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The programs run side by side, and each works out its rows from its own number.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # 32 bits would wrap past 2^31 elements

    squares = tl.zeros((ROWS, BLOCK), tl.float64)  # in fp32 they would overflow from 1e19, and vanish below 1e-23
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        # A block's shape is fixed when it is compiled. The mask says which elements are there; the rest read as 0.
        mask = (row < rows) & (column < width)
        value = read(x + row * width + column, mask).to(tl.float64)
        squares += value * value
    # EDIT: the formula.
    scale = 1 / tl.sqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)

    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        mask = (row < rows) & (column < width)
        normed = (read(x + row * width + column, mask) * scale).to(tl.float32)
        tl.store(out + row * width + column, normed * read(weight + column, column < width), mask)


def launch(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """The kernel takes contiguous tensors, so any other is copied."""
    width = weight.numel()
    rows, block = x.numel() // width, min(triton.next_power_of_2(width), TILE)
    height = TILE // block
    rms_norm_kernel[(triton.cdiv(rows, height),)](
        out, x.contiguous(), weight.contiguous(), float(eps), rows, width, ROWS=height, BLOCK=block
    )


if __name__ == "__main__":
    tilebook.main(__file__)
