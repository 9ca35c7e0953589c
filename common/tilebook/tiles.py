"""Everything that a sample's PyPTO file needs, under one import."""

from collections.abc import Iterator, Sequence
from typing import Any

import pypto
import torch

from tilebook.errors import UnsupportedError
from tilebook.legacy.tiles import not_before
from tilebook.tiling import chip
from tilebook.tiling.boxes import Box, as_boxes
from tilebook.tiling.choice import tunable
from tilebook.tiling.cut import Budget, Cut, Grid, Place, cut_box, spread_box
from tilebook.tiling.matmul import (
    L1_KB,
    CubeTiling,
    cube_depths,
    cube_tile_fits,
    cube_tilings,
    depth_block,
    even_depth,
    split_sum,
    spread_matmul,
    view_depth,
)
from tilebook.tiling.space import Space, Tiling, ceil_div, round_up, spread_elements, spread_flat, spread_rows, waves
from tilebook.tiling.strides import as_matrices, as_rows, in_memory_order, split_rows

__all__ = [
    "L1_KB", "Box", "Budget", "CubeTiling", "Cut", "Grid", "Place", "Space", "Tiling", "UnsupportedError", "as_boxes",
    "as_matrices", "as_rows", "assemble_in_order", "ceil_div", "chip", "cube_depths", "cube_tile_fits", "cube_tilings",
    "cut_box", "depth_block", "even_depth", "from_fp32", "gelu", "in_flight", "in_memory_order", "merge_tiles",
    "not_before", "on_each_row", "round_up", "split_rows", "split_sum", "spread_box", "spread_elements", "spread_flat",
    "spread_matmul", "spread_rows", "sum_levels", "sum_rows", "summed_into", "to_fp32", "tunable", "unrolled_loop",
    "view_depth", "wait_for", "waves",
]  # fmt: skip

_SUMMED_ROWS, _SUMMED_COLUMNS = 128, 128  # the largest tile that sum takes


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


def in_flight(iterations: int) -> dict[str, int]:
    """Runtime options that give this many loop iterations, up to 128, room for their temporaries at the same time.

    The workspace grows with it. By default 128 have room in PyPTO 9.1. In 0.2.0 ten have, which can leave most cores
    idle, and `stitch_function_max_num` would multiply the room by the largest `unroll_list` that was compiled before.
    """
    pools = "stitch_function_inner_memory", "stitch_function_outcast_memory"
    has_pools = pools[0] in pypto.config.get_current_scope().get_options("runtime")  # later releases do not
    return dict.fromkeys(pools if has_pools else ["stitch_function_max_num"], iterations)


def unrolled_loop(count: Any, group: int, name: str, submit_before_loop: bool = False) -> Iterator[Any]:
    """pypto.loop(count) with `group` steps in each iteration, and a second loop for those that are left over.

    It stands in for `unroll_list`, which in PyPTO 0.2.0 swells the workspace of every kernel that is compiled later.
    """
    whole = count // group * group
    for first in pypto.loop(
        0, whole, group, name=name, idx_name=f"{name}_first", submit_before_loop=submit_before_loop
    ):
        for step in range(group):  # later releases of PyPTO log an error for a generator expression
            yield first + step
    if group > 1:
        yield from pypto.loop(
            whole, count, name=f"{name}_rest", idx_name=f"{name}_next", submit_before_loop=submit_before_loop
        )


def wait_for(last: pypto.Tensor, value: pypto.Tensor) -> pypto.Tensor:
    """`value`, unchanged, but made only after `last`, so that nothing spills. `last` may hold inf and NaN.

    In a task with several results PyPTO makes the cheapest first, for all tiles, which then spill until the others.
    `value` is fp32 or int32. `last` is fp32, of the same shape or, for less work, a column.
    """
    zero = pypto.cast(last, pypto.DT_INT32) * 0  # as an integer, since inf * 0.0 is NaN
    return value - (zero if value.dtype == pypto.DT_INT32 else pypto.cast(zero, value.dtype))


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


def assemble_in_order(tile: pypto.Tensor, at: Sequence[Any], out: pypto.Tensor, order: Sequence[int]) -> None:
    """pypto.assemble for a tile of a Box, whose axes `out` has in `order`."""
    shape = list(tile.shape)
    if order[3] != 3:  # the core swaps the last two axes
        tile = pypto.transpose(tile, 2, 3)
        pypto.set_vec_tile_shapes(*tile.shape)
    if order[1] != 1:  # and the store swaps these
        tile = pypto.transpose(tile, 1, 2)
    pypto.assemble(tile, [at[axis] for axis in order], out)
    pypto.set_vec_tile_shapes(*shape)


def sum_levels(rows: int) -> int:
    """How many levels sum_rows needs for that many rows."""
    return 1 if rows <= _SUMMED_ROWS else 1 + sum_levels(ceil_div(rows, _SUMMED_ROWS))


def sum_rows(partials: pypto.Tensor, out: pypto.Tensor, levels: int) -> None:
    """Add up the rows of an fp32 matrix into the one row of `out`. The order is fixed, so runs give equal bits."""
    rows, width = partials.shape[0], out.shape[1]
    shape = [_SUMMED_ROWS, min(round_up(width, 16), _SUMMED_COLUMNS)]
    across = ceil_div(width, shape[1])
    pypto.set_vec_tile_shapes(*shape)
    for level in range(levels):
        down = pypto.ceildiv(rows, shape[0])
        # PyPTO 0.2.0 gives all temporaries of symbolic shape one address, so these have a fixed one.
        # The first of three or more levels would then be too large, so it alone follows the input.
        most = down if level == 0 and levels > 2 else _SUMMED_ROWS ** (levels - 1 - level)
        sums = out if level == levels - 1 else pypto.tensor([most, width], pypto.DT_FP32)
        for block in pypto.loop(down * across, name=f"sum_{level}", idx_name=f"at_{level}", submit_before_loop=True):
            row, column = block // across, block % across * shape[1]
            valid = [pypto.min(rows - row * shape[0], shape[0]), pypto.min(width - column, shape[1])]
            total = pypto.sum(pypto.view(partials, shape, [row * shape[0], column], valid_shape=valid), 0, True)
            pypto.assemble(from_fp32(total, sums.dtype), [row, column], sums)
        partials, rows = sums, down


def summed_into(
    gradient: torch.Tensor | None, weight: torch.Tensor, pieces: Sequence[Any]
) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each piece of a split input, with the row for its part of a weight's gradient. One piece writes it directly."""
    if gradient is not None and len(pieces) == 1:
        yield pieces[0], gradient.view(1, -1)
        return
    parts = weight.new_empty((len(pieces), 1, weight.numel()), dtype=torch.float32)
    yield from zip(pieces, parts, strict=True)
    if gradient is not None:
        gradient.copy_(parts.sum(0).view(gradient.shape))
