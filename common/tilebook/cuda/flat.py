"""Shares a stretch of memory among programs, 16 bytes at a time whatever its length.

Triton uses 16-byte accesses under a mask only where it can prove that the mask is the same for all 16 bytes, which
takes a length that is a multiple of 16. So the blocks cover such a length, and one more program takes the leftover:

    if takes_leftover(size, BLOCK):
        step(..., *leftover(size))
    else:
        step(..., *block(size, BLOCK))
"""

from typing import Any

from tilebook.cuda.launch import Launch, cdiv
from tilebook.cuda.toolchain import tl, triton


@triton.jit
def block(size: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr = tl.int64) -> tl.tuple:
    """This program's offsets and their mask."""
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    return at, at < (size >> 4) * 16


@triton.jit
def takes_leftover(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK >= (size >> 4) * 16


@triton.jit
def leftover(size: tl.tensor) -> tl.tuple:
    at = (size >> 4) * 16 + tl.arange(0, 16)
    return at, at < size


def block_for(size: int, itemsize: int, loads: int = 1) -> int:
    """For four warps, with 16 bytes for each thread, or several such `loads` in a long stretch. A short one is all
    latency, and spreads better in smaller blocks."""
    return 512 if size < 2**19 else 2048 // itemsize * (loads if size >= 2**22 else 1)


def programs_for(size: int, block: int) -> int:
    return cdiv(size // 16 * 16, block) + (size % 16 > 0)


def over(kernel: Any, size: int, itemsize: int, loads: int = 1, **fixed: Any) -> Launch:
    """A launch of a kernel that has the parameters `size` and BLOCK."""
    block = block_for(size, itemsize, loads)
    return Launch(kernel, programs_for(size, block), size=size, BLOCK=block, **fixed)
