"""A middle axis that fits the buffer, but is longer than the 255 rows that amax and sum take.

Its two halves are a tile each. Both stay in the buffer until the results are stored, so each element is read once.
"""

import dataclasses

import pypto
import torch

from tilebook.tiles import (
    Box,
    Budget,
    Cut,
    Grid,
    Space,
    ceil_div,
    chip,
    cut_box,
    from_fp32,
    merge_tiles,
    spread_box,
    to_fp32,
    tunable,
    unrolled_loop,
)

AS_STORED = (0, 1, 2, 3)
NARROWEST = 32  # the fewest columns that cut_box gives a tile that holds a whole axis


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def two_tiles_kernel(x: pypto.Tensor([pypto.DYNAMIC] * 4), out: pypto.Tensor([pypto.DYNAMIC] * 4), cut: Cut):
    grid = Grid(cut, out.shape)
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for block in unrolled_loop(grid.blocks, cut.unroll, "blocks"):
        pypto.set_pass_options(sg_set_scope=1)  # the two tiles share the maximum and the sum, so they make one task
        upper, lower = grid.tiles(block)
        first = to_fp32(pypto.view(x, upper.shape, upper.source, valid_shape=upper.valid))
        second = to_fp32(pypto.view(x, lower.shape, lower.source, valid_shape=lower.valid))
        # EDIT: the formula.
        largest = pypto.maximum(pypto.amax(first, 2, True), pypto.amax(second, 2, True))
        first, second = pypto.exp(first - largest), pypto.exp(second - largest)
        total = pypto.sum(first, 2, True) + pypto.sum(second, 2, True)
        pypto.assemble(from_fp32(first / total, out.dtype), upper.at, out)
        pypto.assemble(from_fp32(second / total, out.dtype), lower.at, out)


def fits_two_tiles(box: Box) -> bool:
    is_middle = box.axis == 2 and box.order == AS_STORED
    return is_middle and chip.REDUCE_TILE_ROWS < box.sizes[2] <= 2 * chip.REDUCE_TILE_ROWS


@tunable(dynamic=4)
def choose_half_budget(a: int, b: int, half: int, d: int, dtype: torch.dtype) -> Space[Budget]:
    # For each element of a tile: both halves, a widened reduction, the next load, the last store, and gaps.
    most = Budget(chip.UB_SAFE_BYTES // (3 * 4 + 2 * dtype.itemsize + 2))
    return spread_box((a, b, half, d), 2, AS_STORED, most)


def in_two_tiles(out: torch.Tensor, x: torch.Tensor, box: Box) -> None:
    """The tiles are those of a box that has each half as a matrix of its own."""
    a, b, length, d = box.sizes
    halved = dataclasses.replace(box, sizes=(a, 2 * b, ceil_div(length, 2), d))
    budget = choose_half_budget(*halved.sizes, x.dtype)
    room = max(budget.tile_elements, halved.sizes[2] * NARROWEST)  # whatever the budget, a half is not cut again
    tile, pairs = cut_box(halved, Budget(room)).tile, ceil_div(budget.tiles, 2)
    cut = Cut(2, AS_STORED, box.start, tile, run=2, chunks=1, merge=pairs, unroll=pairs * budget.tasks)
    two_tiles_kernel(x, out, cut)
