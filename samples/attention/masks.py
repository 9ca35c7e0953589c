"""The causal mask and the window. One small band of 0 and -inf serves every block, as a slice at the right column."""

import pypto
import torch

from tilebook.tiles import to_fp32

Index = int | pypto.SymbolicScalar


def window_for(window: int | None, keys: int) -> int:
    """0 if it hides nothing, so that such calls share the kernels that have no window."""
    return int(window) if window and window < keys else 0


def band(q: torch.Tensor, causal: bool, window: int, rows: int, columns: int) -> torch.Tensor:
    """For blocks of that size. No block meets both edges of a window over rows + columns, so its middle is left out."""
    if not causal:
        return q.new_empty(1, 1)  # never read
    width = min(window, rows + columns)
    hidden = q.new_full((rows, width + rows + 2 * columns), -torch.inf, dtype=torch.bfloat16)  # half the bytes
    if not window:
        return hidden.triu_(columns + 1)
    return hidden.tril(columns).add_(hidden.triu_(columns + width + 1))


def masked(scores: pypto.Tensor, mask: pypto.Tensor, ahead: Index, window: int) -> pypto.Tensor:
    """`mask` is a `band`. The block's first key lies `ahead` of the last one that its first query sees."""
    rows, columns = scores.shape
    width = min(window, rows + columns)
    behind = pypto.min(ahead + window - width, -columns) if window else -columns  # at -columns, all is seen
    at = [0, pypto.max(columns + width + pypto.max(ahead, behind), 0)]  # and at column 0, nothing is
    return scores + to_fp32(pypto.view(mask, scores.shape, at, valid_shape=scores.valid_shape))
