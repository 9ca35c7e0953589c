"""Where each head's rows are in memory. Heads are counted through the whole batch."""

import pypto
import torch

from tilebook.tiles import UnsupportedError, chip, round_up

Index = int | pypto.SymbolicScalar


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """[batch, seq, heads, dim] as the matrix that it is in memory: the heads side by side, or one below another."""
    heads_first = x.transpose(1, 2)  # as in the cache of Hugging Face's transformers
    matrix = heads_first.flatten(0, 2) if heads_first.is_contiguous() else x.contiguous().flatten(2).flatten(0, 1)
    if matrix.numel() > chip.MAX_ELEMENTS or matrix.shape[1] > chip.MATMUL_LAST_AXIS:
        raise UnsupportedError(
            f"attention: the chip takes up to {chip.MAX_ELEMENTS:,} elements, and {chip.MATMUL_LAST_AXIS:,} for each "
            f"token, got shape {list(x.shape)}. Split the batch or the heads."
        )
    return matrix


def length_of(matrix: pypto.Tensor, heads: Index, dim: int) -> Index:
    """The rows that each head has."""
    return matrix.shape[0] * (matrix.shape[1] // dim) // heads


def corner(matrix: pypto.Tensor, length: Index, dim: int, head: Index, row: Index) -> list[Index]:
    across = matrix.shape[1] // dim
    return [head // across * length + row, head % across * dim]


def view_head(
    matrix: pypto.Tensor, length: Index, dim: int, head: Index, row: Index, rows: int, valid_rows: Index
) -> pypto.Tensor:
    at = corner(matrix, length, dim, head, row)
    return pypto.view(matrix, [rows, round_up(dim, 16)], at, valid_shape=[valid_rows, dim])
