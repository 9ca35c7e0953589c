"""Softmax with no copy for another axis or layout, and no spill on an axis that is longer than a tile."""

import pypto
import torch

from tilebook.tiles import (
    Budget,
    Cut,
    Grid,
    Space,
    as_boxes,
    assemble_in_order,
    chip,
    cut_box,
    from_fp32,
    merge_tiles,
    spread_box,
    to_fp32,
    tunable,
    unrolled_loop,
)

from .. import softmax as plain
from .long_axis import combine, scan, scratch_for
from .two_tiles import fits_two_tiles, in_two_tiles


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def any_axis_kernel(x: pypto.Tensor([pypto.DYNAMIC] * 4), out: pypto.Tensor([pypto.DYNAMIC] * 4), cut: Cut):
    """A tile holds the whole axis, so each element is read once. A block is one tile."""
    grid = Grid(cut, out.shape)
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.merge)
    pypto.experimental.set_operation_options(combine_axis=False)  # the axis may have length 1

    for block in unrolled_loop(grid.blocks, cut.unroll, "blocks"):  # unrolled, so that there are tiles to merge
        pypto.set_pass_options(sg_set_scope=1)
        tile = grid.tiles(block)[0]
        values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
        # EDIT: the formula.
        powers = pypto.exp(values - pypto.amax(values, grid.axis, True))
        assemble_in_order(from_fp32(powers / pypto.sum(powers, grid.axis, True), out.dtype), tile.at, out, cut.order)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def long_axis_kernel(
    x: pypto.Tensor([pypto.DYNAMIC] * 4),
    maxima: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),  # these two are scratch
    sums: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    # The same again, to read. Through one name, PyPTO 9.1 would make the readers take turns.
    maxima_again: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    sums_again: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC] * 4),
    cut: Cut,
):
    """Each element is read twice. The axis is shared among blocks, so even one long row keeps every core at work."""
    grid = Grid(cut, out.shape)
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.merge)
    pypto.experimental.set_operation_options(combine_axis=False)  # it would store scan's columns as rows

    scan(x, grid, [maxima, sums])
    for block in unrolled_loop(grid.blocks, cut.unroll, "blocks", submit_before_loop=True):  # after all of the scan
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share the maximum and the sum, so they make one task
        largest, total = combine([maxima_again, sums_again], grid, block)
        for tile in grid.tiles(block):
            values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
            # EDIT: the formula.
            assemble_in_order(from_fp32(pypto.exp(values - largest) / total, out.dtype), tile.at, out, cut.order)


@tunable(dynamic=4)
def choose_budget(
    a: int, b: int, c: int, d: int, axis: int, order: tuple[int, ...], dtype: torch.dtype
) -> Space[Budget]:
    # For each element: the values, a reduction that is widened to their size, the next load, the last store, and
    # 2 bytes for the gaps that these leave in the buffer. To transpose a tile takes two more of its dtype.
    live_bytes = 4 + 4 + (2 if order[3] == 3 else 4) * dtype.itemsize + 2
    return spread_box((a, b, c, d), axis, order, Budget(chip.UB_SAFE_BYTES // live_bytes, piece_rows=8))


def launch(out: torch.Tensor, x: torch.Tensor, dim: int) -> None:
    moved = torch.atleast_1d(x).movedim(dim, -1)
    if x.is_contiguous() and moved.is_contiguous() and moved.shape[-1] <= plain.TILE_ELEMENTS:  # the usual case
        return plain.launch(out, x, dim)
    for box, (out_box, x_box) in as_boxes(dim, out, x):  # these are views: `x` is read where it lies
        if fits_two_tiles(box):
            in_two_tiles(out_box, x_box, box)
            continue
        cut = cut_box(box, choose_budget(*box.sizes, box.axis, box.order, x.dtype))
        if cut.in_pieces:
            scratch = scratch_for(cut, out_box), scratch_for(cut, out_box)
            long_axis_kernel(x_box, *scratch, *scratch, out_box, cut)
        else:
            any_axis_kernel(x_box, out_box, cut)
