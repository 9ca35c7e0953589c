"""Softmax's gradient with no copy for another axis or a slice, and no spill on an axis that is longer than a tile."""

import pypto
import torch

from tilebook.tiles import (
    Budget,
    Cut,
    Grid,
    Space,
    as_boxes,
    chip,
    cut_box,
    from_fp32,
    merge_tiles,
    spread_box,
    to_fp32,
    tunable,
    unrolled_loop,
)

from .long_axis import combine, scan, scratch_for


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def any_axis_backward_kernel(
    x: pypto.Tensor([pypto.DYNAMIC] * 4),
    grad: pypto.Tensor([pypto.DYNAMIC] * 4),
    maxima: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),  # these three are scratch
    sums: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    means: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    # The same again, to read. Through one name, PyPTO 9.1 would make the readers take turns.
    maxima_again: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    sums_again: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    means_again: pypto.Tensor([pypto.DYNAMIC] * 4, pypto.DT_FP32),
    grad_x: pypto.Tensor([pypto.DYNAMIC] * 4),
    cut: Cut,
):
    """x and grad are read once, or twice if the axis is longer than a tile."""
    grid = Grid(cut, grad_x.shape)
    pypto.set_vec_tile_shapes(*cut.tile)
    merge_tiles(cut.merge)
    # With it, PyPTO 0.2.0 would store scan's columns as rows, and sum a width of 1 across the rows.
    pypto.experimental.set_operation_options(combine_axis=False)

    if cut.in_pieces:
        scan(x, grid, [maxima, sums, means], grad)
    for block in unrolled_loop(grid.blocks, cut.unroll, "blocks", submit_before_loop=cut.in_pieces):
        pypto.set_pass_options(sg_set_scope=1)  # tiles that share a summary make one task
        summary = combine([maxima_again, sums_again, means_again], grid, block) if cut.in_pieces else []
        for tile in grid.tiles(block):
            values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
            upstream = to_fp32(pypto.view(grad, tile.shape, tile.at, valid_shape=tile.valid))
            pypto.assemble(from_fp32(gradient(values, upstream, grid.axis, summary), grad_x.dtype), tile.at, grad_x)


# EDIT: the formula.
def gradient(x: pypto.Tensor, grad: pypto.Tensor, axis: int, summary: list[pypto.Tensor]) -> pypto.Tensor:
    """If the tile is only a piece of the axis, `summary` has the three reductions along all of it."""
    powers = pypto.exp(x - (summary[0] if summary else pypto.amax(x, axis, True)))
    y = powers / (summary[1] if summary else pypto.sum(powers, axis, True))
    return y * (grad - (summary[2] if summary else pypto.sum(y * grad, axis, True)))


@tunable(dynamic=4)
def choose_budget(a: int, b: int, c: int, d: int, axis: int, dtype: torch.dtype) -> Space[Budget]:
    # For each element: y, grad, two reductions widened to their size, and three tiles on their way in or out.
    most = Budget(chip.UB_SAFE_BYTES // (4 * 4 + 3 * dtype.itemsize), piece_rows=8)
    return spread_box((a, b, c, d), axis, (0, 1, 2, 3), most)


def launch(grad_x: torch.Tensor, grad_out: torch.Tensor, x: torch.Tensor, dim: int) -> None:
    for box, (grad_x_box, x_box, grad_box) in as_boxes(dim, grad_x, x, grad_out.contiguous()):
        cut = cut_box(box, choose_budget(*box.sizes, box.axis, x.dtype))
        scratch = [scratch_for(cut, grad_x_box) for _ in range(3)]
        any_axis_backward_kernel(x_box, grad_box, *scratch, *scratch, grad_x_box, cut)
