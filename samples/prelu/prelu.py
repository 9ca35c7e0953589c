"""PReLU: y = x where x > 0, else weight * x. Every layout becomes a matrix with a weight for each row or column."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, merge_tiles, spread_elements, to_fp32, tunable

from .prelu_layouts import weighted_matrices


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def prelu_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # [1, columns] if by_column, else [rows, 1]
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    start: int,  # the column of `x` at which the rows start, if they have gaps between them
    by_column: bool,
    tiling: Tiling,
):
    """Each element is read once and written once."""
    rows, columns = out.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            pypto.set_pass_options(sg_set_scope=1)  # tiles that share a load of weights stay in one task
            # PyPTO broadcasts along one axis only, which is all that either layout needs.
            if by_column:
                slope = to_fp32(pypto.view(weight, [1, tiling.columns], [0, column], valid_shape=[1, valid[1]]))
            else:
                # A load has a large fixed cost, so one fetches the weights of many tiles.
                pypto.set_vec_tile_shapes(max(128 // tiling.tile_rows, 1) * tiling.tile_rows, 16)
                slope = to_fp32(pypto.view(weight, [tiling.rows, 1], [row, 0], valid_shape=[valid[0], 1]))
                pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
            block = to_fp32(pypto.view(x, [tiling.rows, tiling.columns], [row, start + column], valid_shape=valid))
            # EDIT: the formula. A select is exact and keeps NaN and -0; max(x, 0) + w * min(x, 0) would not.
            y = pypto.where(pypto.gt(block, 0.0), block, block * slope)
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


@tunable
def choose_tiling(size: int, width: int, by_column: bool, dtype: torch.dtype) -> Space[Tiling]:
    """`width` is 0 for a tensor that is one flat row."""
    # For each element: x, the product and the result in fp32, a byte of mask and scratch, and the next load.
    live_bytes = 3 * 4 + 1 + dtype.itemsize
    if by_column and not 0 < width <= 2048:  # a long row of weights is a tile in itself
        live_bytes += 4 + dtype.itemsize
    return spread_elements(size, width, chip.UB_SAFE_BYTES // live_bytes)


def launch(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    for weights, by_column, (out_matrix, x_matrix), (_, start) in weighted_matrices(weight, out, x):
        rows, width = out_matrix.shape
        tiling = choose_tiling(rows * width, width if rows > 1 else 0, by_column, x.dtype)
        prelu_kernel(x_matrix, weights, out_matrix, start, by_column, tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
