"""Softmax along any axis of a box of four, and along rows that are longer than a tile."""

import pypto
import torch

from tilebook.tiles import (
    Box,
    Budget,
    Cut,
    Grid,
    Space,
    assemble_in_order,
    chip,
    cut_box,
    from_fp32,
    merge_tiles,
    spread_box,
    to_fp32,
    tunable,
)

from .softmax_long import combine, scan


# EDIT: the formula, in both kernels.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def any_axis_kernel(x: pypto.Tensor([pypto.DYNAMIC] * 4), out: pypto.Tensor([pypto.DYNAMIC] * 4), cut: Cut):
    """A tile holds the whole axis, so each element is read once. A block is one tile."""
    grid = Grid(cut, out.shape)
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.merge)

    for block in pypto.loop(grid.blocks, unroll_list=[cut.unroll]):  # unrolled, so that there are tiles to merge
        tile = grid.tiles(block)[0]
        values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
        powers = pypto.exp(values - pypto.amax(values, grid.axis, True))
        assemble_in_order(from_fp32(powers / pypto.sum(powers, grid.axis, True), out.dtype), tile.at, out, cut.order)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def long_axis_kernel(x: pypto.Tensor([pypto.DYNAMIC] * 4), out: pypto.Tensor([pypto.DYNAMIC] * 4), cut: Cut):
    """Each element is read twice. The axis is shared among blocks, so even one long row keeps every core at work."""
    grid = Grid(cut, out.shape)
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.merge)

    partials = scan(x, grid)
    # One barrier is far cheaper than tracking which block waits for which.
    for block in pypto.loop(grid.blocks, submit_before_loop=True, unroll_list=[cut.unroll]):
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share the maximum and the sum, so they make one task
        largest, total = combine(partials, grid, block)
        for tile in grid.tiles(block):
            values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
            assemble_in_order(from_fp32(pypto.exp(values - largest) / total, out.dtype), tile.at, out, cut.order)


@tunable(dynamic=4)
def choose_budget(
    a: int, b: int, c: int, d: int, axis: int, order: tuple[int, ...], dtype: torch.dtype
) -> Space[Budget]:
    # For each element: the values, a reduction that is widened to their size, the next load, the last store, and
    # 2 bytes for the gaps that these leave in the buffer. To transpose a tile takes two more of its dtype.
    live_bytes = 4 + 4 + (2 if order[3] == 3 else 4) * dtype.itemsize + 2
    return spread_box((a, b, c, d), axis, order, Budget(chip.UB_SAFE_BYTES // live_bytes, piece_rows=8))


def along_any_axis(out: torch.Tensor, x: torch.Tensor, box: Box) -> None:
    cut = cut_box(box, choose_budget(*box.sizes, box.axis, box.order, x.dtype))
    (long_axis_kernel if cut.in_pieces else any_axis_kernel)(x, out, cut)
