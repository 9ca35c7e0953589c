"""RMSNorm's gradients with no copy of a sliced x and no spill. Each tile writes its own sums for the weight."""

import pypto
import torch

from tilebook.tiles import (
    Box,
    Budget,
    Cut,
    Grid,
    Space,
    as_rows,
    ceil_div,
    chip,
    cut_box,
    from_fp32,
    merge_tiles,
    split_rows,
    spread_box,
    sum_levels,
    sum_rows,
    summed_into,
    to_fp32,
    tunable,
    unrolled_loop,
)

from .long_rows import combine, root_mean_square, scan, scratch_for, weights_of

AS_STORED = (0, 1, 2, 3)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def tiled_backward_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    shares: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_FP32),  # these three are scratch
    means: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_FP32),
    sums: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_FP32),
    # The first two again, to read. Through one name, PyPTO 9.1 would make the readers take turns.
    shares_again: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_FP32),
    means_again: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_FP32),
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    eps: float,
    cut: Cut,
    levels: int,
):
    """x and grad are read once if a tile holds several whole rows, and else twice."""
    grid, width = Grid(cut, grad_x.shape), weight.shape[1]
    pypto.set_vec_tile_shapes(*grid.tile)
    merge_tiles(cut.run * cut.merge)
    # With it, PyPTO 0.2.0 would store scan's columns as rows, and sum a width of 1 across the rows.
    pypto.experimental.set_operation_options(combine_axis=width > 1 and not cut.in_pieces)

    if cut.in_pieces:
        scan(x, cut, grad_x.shape, width, eps, [shares, means], grad, weight)
    for block in unrolled_loop(grid.blocks, cut.unroll, "blocks", submit_before_loop=cut.in_pieces):
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share their rms or their weights, so they make one task
        summary = combine([shares_again, means_again], grid, block, eps, x.dtype) if cut.in_pieces else []
        for tile in grid.tiles(block):
            values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
            upstream = to_fp32(pypto.view(grad, tile.shape, tile.at, valid_shape=tile.valid))
            rms = summary[0] if cut.in_pieces else root_mean_square(values, 1, width, eps, x.dtype)
            normed, scaled = values / rms, upstream * weights_of(weight, grid, tile)
            mean = summary[1] if cut.in_pieces else pypto.sum(scaled * normed, 1, True) / width
            pypto.assemble(from_fp32((scaled - normed * mean) / rms, x.dtype), tile.at, grad_x)
            pypto.assemble(pypto.sum(upstream * normed, 0, True), [tile.at[0] // tile.shape[0], tile.at[1]], sums)
    sum_rows(sums, grad_weight, levels)


@tunable
def choose_budget(rows: int, width: int, dtype: torch.dtype) -> Space[Budget]:
    # For each element: x, grad, the weights and two products in fp32, and three tiles in transit.
    # A tile writes one fp32 row of sums, so below four rows it is cheaper to read twice, in tall tiles.
    most = Budget(chip.UB_SAFE_BYTES // (5 * 4 + 3 * dtype.itemsize), least_rows=4, piece_rows=32)
    return spread_box((1, 1, rows, width), 3, AS_STORED, most)


def launch(
    grad_x: torch.Tensor | None, grad_weight: torch.Tensor | None, grad_out: torch.Tensor, x: torch.Tensor,
    weight: torch.Tensor, eps: float,
) -> None:  # fmt: skip
    width, weights = len(weight), weight.contiguous()[None]
    x_rows, start = as_rows(x, width)
    grad_x = x.new_empty(x.shape) if grad_x is None else grad_x  # the kernel makes both gradients
    pieces = list(split_rows(x_rows, grad_out.contiguous().view(-1, width), grad_x.view(-1, width)))
    for (x_part, grad_part, grad_x_part), total in summed_into(grad_weight, weight, pieces):
        rows = len(x_part)
        cut = cut_box(Box((1, 1, rows, width), 3, AS_STORED, (0, 0, 0, start)), choose_budget(rows, width, x.dtype))
        sums = x.new_empty((ceil_div(rows, cut.tile[2]), width), dtype=torch.float32)
        shares, means = scratch_for(cut, grad_x_part), scratch_for(cut, grad_x_part)
        scratch = shares, means, sums, shares, means
        levels = sum_levels(len(sums))
        tiled_backward_kernel(x_part, grad_part, weights, *scratch, grad_x_part, total, float(eps), cut, levels)
