"""What both passes do with a block of one head. The attention sample explains each piece."""

from typing import TypeAlias

import pypto
import torch

from tilebook.tiles import L1_KB, UnsupportedError, chip, cube_depths, round_up, to_fp32

Index: TypeAlias = int | pypto.SymbolicScalar


def span(offsets: pypto.Tensor, sequence: Index, tokens: Index) -> tuple[Index, Index]:
    """A sequence's first row and its length. Nobody has checked the offsets on a device, so they are kept in range."""
    start = pypto.min(pypto.max(offsets[sequence], 0), tokens)  # an element of an int32 tensor is a scalar
    return start, pypto.min(pypto.max(offsets[sequence + 1], start), tokens) - start


def view_head(matrix: pypto.Tensor, dim: int, head: Index, row: Index, rows: int, valid_rows: Index) -> pypto.Tensor:
    """The valid shape ends with the sequence, so the next one's rows never take part."""
    return pypto.view(matrix, [rows, round_up(dim, 16)], [row, head * dim], valid_shape=[valid_rows, dim])


def product(a: pypto.Tensor, b: pypto.Tensor, a_trans: bool = False, b_trans: bool = False) -> pypto.Tensor:
    height, depth = a.shape[::-1] if a_trans else a.shape
    rows, columns = min(height, 128), min(b.shape[0 if b_trans else 1], 256)
    depths = cube_depths(rows, columns, depth, pypto.bytes_of(a.dtype), L1_KB // 2)
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    return pypto.matmul(a, b, pypto.DT_FP32, a_trans=a_trans, b_trans=b_trans)


def scores_of(q: pypto.Tensor, k: pypto.Tensor) -> pypto.Tensor:
    """q @ k.T behind a view. Without one, a scope that reads the scores pulls the matmul into its vector task."""
    scores = product(q, k, b_trans=True)
    rows, columns = scores.valid_shape
    return pypto.view(scores, scores.shape, [0, 0], valid_shape=[rows, pypto.max(columns, 1)])


def set_row_tiles(rows: int, width: int, elements: int = 8192) -> None:
    """Vector tiles of whole rows. Their height is a power of two, so that none lies across a cube tile's edge."""
    pypto.set_vec_tile_shapes(min(rows, 128, 1 << ((elements // width).bit_length() - 1)), width)


def band(q: torch.Tensor, causal: bool, window: int, rows: int, columns: int) -> torch.Tensor:
    """A band of 0 in -inf, of which each block of that size takes a slice. A wide window's middle is left out."""
    if not causal:
        return q.new_empty(1, 1)  # never read
    width = min(window, rows + columns)
    hidden = q.new_full((rows, width + rows + 2 * columns), -torch.inf, dtype=torch.bfloat16)  # half the bytes
    return hidden.tril(columns).add_(hidden.triu_(columns + width + 1)) if window else hidden.triu_(columns + 1)


def masked(scores: pypto.Tensor, mask: pypto.Tensor, ahead: Index, window: int) -> pypto.Tensor:
    """`mask` is a `band`. The block's first key lies `ahead` of the last one that its first query sees."""
    rows, columns = scores.shape
    width = min(window, rows + columns)
    behind = pypto.min(ahead + window - width, -columns) if window else -columns
    at = [0, pypto.max(columns + width + pypto.max(ahead, behind), 0)]
    return scores + to_fp32(pypto.view(mask, scores.shape, at, valid_shape=scores.valid_shape))


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """A row for each token, with its heads side by side. It is copied unless it is contiguous."""
    if x.numel() > chip.MAX_ELEMENTS or x.shape[1] * x.shape[2] > chip.MATMUL_LAST_AXIS:
        raise UnsupportedError(
            f"varlen_attention: the chip takes up to {chip.MAX_ELEMENTS:,} elements, and {chip.MATMUL_LAST_AXIS:,} "
            f"for each token, got shape {list(x.shape)}. Split the batch or the heads."
        )
    return x.contiguous().flatten(1)


def kernel_options(q: torch.Tensor, k: torch.Tensor, causal: bool, scale: float | None, window: int | None) -> tuple:
    """The kernels' dim, group, scale, causal and window. A window of 0 is none, and so is one past any length."""
    dim, window = q.shape[2], int(window) if window and window < 2**30 else 0
    return dim, q.shape[1] // k.shape[1], float(dim**-0.5 if scale is None else scale), bool(causal), window
