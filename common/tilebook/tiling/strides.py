"""PyPTO takes only contiguous tensors. These find the contiguous memory that a strided tensor lies in, with no copy."""

import itertools
from collections.abc import Iterator

import torch

from tilebook.errors import UnsupportedError
from tilebook.tiling import chip


def enclosing(x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The contiguous tensor that `x` is a slice of, and the offsets of that slice. If there is none, a copy of `x`."""
    steps = x.stride()
    nested = list(itertools.pairwise(steps))
    if not x.is_contiguous() and steps[-1] == 1 and 0 < steps[0] <= chip.MAX_ELEMENTS and all(steps):
        shape = [len(x), *(outer // inner for outer, inner in nested)]
        room = x.untyped_storage().nbytes() // x.element_size() - len(x) * steps[0]
        # The gaps before the first row and after the last must exist too, so the slice's place matters.
        for shift in int(x.storage_offset()) % steps[0], 0:
            start = (0, *(shift % outer // inner for outer, inner in nested))
            inside = all(at + size <= most for at, size, most in zip(start, x.shape, shape, strict=True))
            if inside and x.storage_offset() - shift <= room and not any(outer % inner for outer, inner in nested):
                return x.as_strided(shape, steps, x.storage_offset() - shift), start
    return x.contiguous(), (0,) * x.dim()


def as_rows(x: torch.Tensor, width: int) -> tuple[torch.Tensor, int]:
    """A matrix that holds x's runs of `width` elements, one in each row, and the column at which they start."""
    matrix, (_, start) = enclosing(x.reshape(-1, width))
    return matrix, start


def as_matrices(out: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[list[torch.Tensor], tuple[int, ...]]]:
    """An elementwise kernel's tensors as matrices, and the column at which each starts. Usually this yields once.

    Tensors that are dense in `out`'s memory order become a single row. One in another order is copied.
    """
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    tensors = [tensor.permute(order) for tensor in (out, *others)]
    tensors = [tensor if _run(tensor) > 1 else tensor.contiguous() for tensor in tensors]
    width = min(map(_run, tensors))
    is_flat = width == out.numel()
    matrices, starts = zip(*(as_rows(tensor, 1 if is_flat else width) for tensor in tensors), strict=True)
    for pieces in split_rows(*matrices):
        yield [piece.view(1, -1) if is_flat else piece for piece in pieces], starts


def _run(x: torch.Tensor) -> int:
    """How many of x's elements follow one another in memory, with no gap."""
    run = 1
    for size, step in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if size > 1 and step != run:
            break
        run *= size
    return run


def in_memory_order(out: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """`out` and `inputs` as contiguous tensors, with the axes in `out`'s memory order. Equal layouts cost no copy."""
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    return [out.permute(order), *(tensor.permute(order).contiguous() for tensor in inputs)]


def split_rows(*matrices: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """The matrices, cut at the same rows so that no piece is past the chip's 2^31 - 1 elements. Usually one piece."""
    width = max(matrix.shape[1] for matrix in matrices)
    if width > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"A row of {width:,} elements is past the chip's {chip.MAX_ELEMENTS:,}. Split the input."
        )
    rows = chip.MAX_ELEMENTS // width
    rows = rows // 256 * 256 or rows  # keeps each piece's address aligned
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)
