"""RMSNorm of a sliced, transposed or permuted input, and of rows that are longer than a tile."""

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
    unrolled_loop,
)

from .long_rows import combine, root_mean_square, scan, scratch_for, weights_of


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def any_layout_kernel(
    x: pypto.Tensor([pypto.DYNAMIC] * 4),
    weight: pypto.Tensor([pypto.STATIC] * 4),  # it lies along the reduced axis
    shares: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),  # scratch
    # The same again, to read. Through one name, PyPTO 9.1 would make the readers take turns.
    shares_again: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC] * 4),
    eps: float,
    cut: Cut,
):
    """x is read once, or twice if a row is longer than a tile."""
    grid, width = Grid(cut, out.shape), weight.shape[cut.axis]
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.run * cut.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    if cut.in_pieces:
        scan(x, cut, out.shape, width, eps, [shares])
    for block in unrolled_loop(grid.blocks, cut.unroll, "blocks", submit_before_loop=cut.in_pieces):
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share their rms or their weights, so they make one task
        summary = combine([shares_again], grid, block, eps, x.dtype) if cut.in_pieces else []
        for tile in grid.tiles(block):
            values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
            rms = summary[0] if cut.in_pieces else root_mean_square(values, grid.axis, width, eps, x.dtype)
            y = values / rms * weights_of(weight, grid, tile)
            assemble_in_order(from_fp32(y, out.dtype), tile.at, out, cut.order)


@tunable(dynamic=4)
def choose_budget(
    a: int, b: int, c: int, d: int, axis: int, order: tuple[int, ...], dtype: torch.dtype
) -> Space[Budget]:
    # For each element: the values, the rms and the weights widened to their size, and three tiles on their way.
    most = Budget(chip.UB_SAFE_BYTES // (3 * 4 + 3 * dtype.itemsize), piece_rows=32)
    return spread_box((a, b, c, d), axis, order, most)


def in_any_layout(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float, box: Box) -> None:
    cut = cut_box(box, choose_budget(*box.sizes, box.axis, box.order, x.dtype))
    weight = weight.view([-1 if axis == box.axis else 1 for axis in range(4)])
    shares = scratch_for(cut, out)
    any_layout_kernel(x, weight, shares, shares, out, eps, cut)
