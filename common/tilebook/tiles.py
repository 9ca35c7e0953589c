"""Everything that a sample's PyPTO file needs, under one import. Each function here is a few lines to paste."""

from collections.abc import Iterator

import pypto
import torch

from tilebook.errors import UnsupportedError
from tilebook.tiling import chip
from tilebook.tiling.choice import tunable
from tilebook.tiling.matmul import (
    L1_KB,
    CubeTiling,
    cube_depths,
    cube_tile_fits,
    cube_tilings,
    depth_block,
    spread_matmul,
)
from tilebook.tiling.space import Space, Tiling, ceil_div, round_up, spread_flat, spread_rows

__all__ = [
    "Space", "Tiling", "UnsupportedError", "ceil_div", "chip", "from_fp32", "gelu", "in_memory_order", "merge_tiles",
    "round_up", "split_rows", "spread_flat", "spread_rows", "to_fp32", "tunable",
]  # fmt: skip
__all__ += [
    "L1_KB", "CubeTiling", "cube_depths", "cube_tile_fits", "cube_tilings", "depth_block", "on_each_row",
    "spread_matmul",
]  # fmt: skip


def to_fp32(tile: pypto.Tensor) -> pypto.Tensor:
    """A view's values in fp32, in the core's buffer. PyPTO would load a bare fp32 view again for each use."""
    return tile * 1.0 if tile.dtype == pypto.DT_FP32 else pypto.cast(tile, pypto.DT_FP32)


def from_fp32(tile: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """PyPTO promises nothing for a cast to the same dtype, so none is made."""
    return tile if dtype == pypto.DT_FP32 else pypto.cast(tile, dtype)


def on_each_row(row: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
    """A [1, n] operand in fp32. It is spread before the cast, as a cast that tiles share becomes a task of its own."""
    if row.dtype == pypto.DT_FP32:
        return row
    return to_fp32(pypto.expand_clone(row, list(like.shape), valid_shape=like.valid_shape))


def merge_tiles(count: int) -> None:
    """Run `count` independent vector tiles as one task, in which one loads while the one before it is computed."""
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: count})  # without the key -2, nothing merges


def gelu(x: pypto.Tensor) -> pypto.Tensor:
    """x * Φ(x) in fp32. PyPTO 0.2.0 has no erf, and 1 + erf would cancel in the negative tail anyway.

    The tail itself is Φ(-a) = exp(-a²/2) * P(a) / Q(a). P and Q are our minimax fit on [0, 13.5], good to 4e-7
    relative; their coefficients are all positive, so nothing cancels. Past a = 15 the exponential is 0.
    """
    size = pypto.abs(pypto.minimum(x, 15.0))  # the minimum keeps inf * 0 away from +inf
    a = pypto.minimum(size, 15.0)
    ratio = ((a * 0.398892331 + 2.80542146) * a + 8.51214188) * a + 11.7891883
    ratio = ratio / ((((a + 7.02716842) * a + 22.4185597) * a + 35.8366905) * a + 23.5783852)
    return pypto.maximum(x, 0.0) - pypto.exp(x * x * -0.5) * ratio * size  # x * Φ(x) = max(x, 0) - |x| * Φ(-|x|)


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
