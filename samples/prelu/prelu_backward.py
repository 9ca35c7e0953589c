"""PReLU's gradients. Where x > 0, x gets grad. Elsewhere x gets grad * weight, and the weight gets grad * x.

What was broadcast going forward is summed going back: each tile writes the sums of its own terms along the axis that
repeated the weight, and a last loop adds those up.
"""

import pypto
import torch
from torch import Tensor

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    ceil_div,
    chip,
    from_fp32,
    merge_tiles,
    round_up,
    spread_elements,
    sum_levels,
    sum_rows,
    summed_into,
    to_fp32,
    tunable,
    unrolled_loop,
)

from .prelu import NARROW, with_weights


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def prelu_backward_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # [1, columns] if by_column, else [rows, 1]
    sums: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),  # scratch: a row or a column for each tile
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # [1, channels]
    by_column: bool,
    tiling: Tiling,
    levels: int,
):
    """x and grad are read once, and grad_x is written once."""
    rows, columns = x.shape
    shape, channels = [tiling.tile_rows, tiling.tile_columns], grad_weight.shape[1]
    down, across = pypto.ceildiv(rows, shape[0]), pypto.ceildiv(columns, shape[1])
    pypto.set_vec_tile_shapes(*shape)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    # A sum over a whole block would keep all its tiles in the buffer, so each tile is viewed and summed alone.
    for tile in unrolled_loop(down * across, tiling.merge, "tiles"):
        row, column = tile // across * shape[0], tile % across * shape[1]
        valid = [pypto.min(rows - row, shape[0]), pypto.min(columns - column, shape[1])]
        block = to_fp32(pypto.view(x, shape, [row, column], valid_shape=valid))
        upstream = to_fp32(pypto.view(grad, shape, [row, column], valid_shape=valid))
        if by_column:
            slope = pypto.view(weight, [1, shape[1]], [0, column], valid_shape=[1, valid[1]])
        else:
            slope = pypto.view(weight, [shape[0], 1], [row, 0], valid_shape=[valid[0], 1])

        # EDIT: the formulas.
        positive = pypto.gt(block, 0.0)
        for_x = pypto.where(positive, upstream, upstream * to_fp32(slope))
        for_weight = pypto.where(positive, 0.0, upstream * block)

        pypto.assemble(from_fp32(for_x, x.dtype), [row, column], grad_x)
        if by_column:
            pypto.assemble(pypto.sum(for_weight, 0, True), [tile // across, column], sums)
        else:
            pypto.assemble(pypto.sum(for_weight, 1, True), [tile % across * rows + row, 0], sums)

    if sums.shape[1] == channels:
        sum_rows(sums, grad_weight, levels)  # in a fixed order, so that every run gives the same bits
    else:  # the one long column goes through the channels in turn, so it folds into a row for each turn
        sum_rows(pypto.reshape(sums, [across * rows // channels, channels], inplace=True), grad_weight, levels)


@tunable
def choose_tiling(size: int, width: int, by_column: bool, dtype: torch.dtype) -> Space[Tiling]:
    if by_column:  # a tile writes one fp32 row of sums, so it should be tall
        width = round_up(ceil_div(width, ceil_div(width, NARROW)), 16)
    # EDIT: the live bytes for each element: x, grad, a product and the result in fp32, two of mask, and the next loads.
    return spread_elements(max(size, width), width, chip.UB_SAFE_BYTES // (4 * 4 + 2 + 2 * dtype.itemsize))


def launch(grad_x: Tensor | None, grad_weight: Tensor | None, grad_out: Tensor, x: Tensor, weight: Tensor) -> None:
    grad_x = x.new_empty(x.shape) if grad_x is None else grad_x  # nobody needs it, but the kernel makes both
    pieces = list(with_weights(weight, grad_x, x, grad_out))
    for (weights, by_column, (result, *inputs)), total in summed_into(grad_weight, weight, pieces):
        rows, width = result.shape
        tiling = choose_tiling(rows * width, width if rows > 1 or by_column else 0, by_column, x.dtype)
        down, across = ceil_div(rows, tiling.tile_rows), ceil_div(width, tiling.tile_columns)
        sums = x.new_empty((down, width) if by_column else (across * rows, 1), dtype=torch.float32)
        levels = sum_levels(sums.numel() // weight.numel())
        prelu_backward_kernel(*inputs, weights, sums, result, total, by_column, tiling, levels)


if __name__ == "__main__":
    tilebook.main(__file__)
