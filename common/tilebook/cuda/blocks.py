"""Loads and stores for a block that may hang over the end of its tensor.

Triton uses 16-byte accesses under a mask only where it can prove that the mask is the same for all 16 bytes, which
takes a length that is a multiple of 16. For any other length it moves one element at a time, several times slower.
So a block that is `whole` goes without its mask, and only the last block pays.
"""

from tilebook.cuda.toolchain import tl, triton


@triton.jit
def load_block(pointers: tl.tensor, mask: tl.tensor, whole: tl.tensor) -> tl.tensor:
    if whole:  # noqa: SIM108 - only one of the two loads may run
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask)
    return values.to(tl.float32)


@triton.jit
def store_block(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, whole: tl.tensor) -> None:
    values = values.to(pointers.dtype.element_ty)
    if whole:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, mask)
