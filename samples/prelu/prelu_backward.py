"""PReLU's gradients. Where x > 0, x gets grad. Elsewhere x gets grad * weight, and the weight gets grad * x.

Each tile writes the sums of its own terms, and a last loop adds those up.
"""

import pypto
import torch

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
)

from .prelu_layouts import weighted_matrices


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def prelu_backward_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # [1, columns] if by_column, else [rows, 1]
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # [1, channels]
    starts: tuple,  # the columns at which the rows of x and grad start
    by_column: bool,
    tiling: Tiling,
    levels: int,
):
    """x and grad are read once. A block is one tile, and the loop is unrolled so that there are tiles to merge."""
    rows, columns = grad_x.shape
    shape, channels = [tiling.tile_rows, tiling.tile_columns], grad_weight.shape[1]
    down, across = pypto.ceildiv(rows, shape[0]), pypto.ceildiv(columns, shape[1])
    sums = pypto.tensor([down, channels] if by_column else [across * rows, 1], pypto.DT_FP32)
    pypto.set_vec_tile_shapes(*shape)
    merge_tiles(tiling.merge)

    for block in pypto.loop(down * across, unroll_list=[tiling.merge]):
        row, column = block // across * shape[0], block % across * shape[1]
        valid = [pypto.min(rows - row, shape[0]), pypto.min(columns - column, shape[1])]
        if by_column:
            slope = pypto.view(weight, [1, shape[1]], [0, column], valid_shape=[1, valid[1]])
        else:
            slope = pypto.view(weight, [shape[0], 1], [row, 0], valid_shape=[valid[0], 1])
        values = to_fp32(pypto.view(x, shape, [row, starts[0] + column], valid_shape=valid))
        upstream = to_fp32(pypto.view(grad, shape, [row, starts[1] + column], valid_shape=valid))
        # EDIT: the formulas.
        positive = pypto.gt(values, 0.0)
        passed = pypto.where(positive, upstream, upstream * to_fp32(slope))
        pypto.assemble(from_fp32(passed, x.dtype), [row, column], grad_x)
        terms = pypto.where(positive, 0.0, upstream * values)
        if by_column:
            pypto.assemble(pypto.sum(terms, 0, True), [block // across, column], sums)
        else:
            pypto.assemble(pypto.sum(terms, 1, True), [block % across * rows + row, 0], sums)
    if by_column or channels == 1:
        sum_rows(sums, grad_weight, levels)
    else:  # the rows go through the channels in turn
        sum_rows(pypto.reshape(sums, [across * rows // channels, channels], inplace=True), grad_weight, levels)


@tunable
def choose_tiling(size: int, width: int, by_column: bool, dtype: torch.dtype) -> Space[Tiling]:
    if by_column:  # a tile writes one fp32 row of sums, so it should be tall
        width = round_up(ceil_div(width, ceil_div(width, 256)), 16)
    # For each element: x, grad, a product and the result in fp32, two bytes of mask and scratch, and the next loads.
    return spread_elements(max(size, width), width, chip.UB_SAFE_BYTES // (4 * 4 + 2 + 2 * dtype.itemsize))


def launch(
    grad_x: torch.Tensor | None, grad_weight: torch.Tensor | None, grad_out: torch.Tensor, x: torch.Tensor,
    weight: torch.Tensor,
) -> None:  # fmt: skip
    grad_x = torch.empty_like(x) if grad_x is None else grad_x  # the kernel makes both gradients
    parts = list(weighted_matrices(weight, grad_x, x, grad_out))
    for (weights, by_column, (result, *inputs), starts), total in summed_into(grad_weight, weight, parts):
        rows, width = result.shape
        tiling = choose_tiling(rows * width, width if rows > 1 or by_column else 0, by_column, x.dtype)
        down, across = ceil_div(rows, tiling.tile_rows), ceil_div(width, tiling.tile_columns)
        levels = sum_levels(down if by_column else across * rows // weight.numel())
        prelu_backward_kernel(*inputs, weights, result, total, starts[1:], by_column, tiling, levels)


if __name__ == "__main__":
    tilebook.main(__file__)
