"""Softmax: y = exp(x - max(x)) / sum(exp(x - max(x))) along one axis."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, as_boxes, chip, from_fp32, merge_tiles, spread_rows, to_fp32, tunable

from .softmax_any_axis import along_any_axis

# EDIT: the bytes that are live for each element: two fp32 tiles, and half of one as amax's scratch.
TILE_ELEMENTS = min(chip.UB_SAFE_BYTES // (4 + 4 + 2), chip.REDUCE_TILE_BYTES // 4)


# EDIT: the formula. The row count is DYNAMIC, so a new one needs no compile.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    start: int,  # the column of `x` at which the rows start, if they have gaps between them
    tiling: Tiling,
):
    """Each element is read once and written once."""
    rows, width = out.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    # Divide by a column without first widening it to a whole tile.
    pypto.experimental.set_operation_options(combine_axis=True)

    for row in pypto.loop(0, rows, tiling.rows):  # iterations run side by side, one on each core
        # The block's shape is fixed; valid_shape says how much of the last one is real.
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, shape, [row, start], valid_shape=valid))
        largest = pypto.amax(block, -1, True)
        if tiling.merge > 1:  # widening this one orders the merged tiles so that none spills out of the buffer
            largest = pypto.expand_clone(largest, shape, valid_shape=valid)
        powers = pypto.exp(block - largest)
        pypto.assemble(from_fp32(powers / pypto.sum(powers, -1, True), out.dtype), [row, 0], out)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    return spread_rows(rows, width, TILE_ELEMENTS, example=Tiling(32, width, 4, 64, 1))


def launch(out: torch.Tensor, x: torch.Tensor, dim: int) -> None:
    for box, (out_box, x_box) in as_boxes(dim, out, x):  # these are views: `x` is read where it lies
        *_, rows, width = box.sizes
        if box.is_rows and width <= TILE_ELEMENTS:
            softmax_kernel(x_box[0, 0], out_box[0, 0], box.start[-1], choose_tiling(rows, width, x.dtype))
        else:
            along_any_axis(out_box, x_box, box)


if __name__ == "__main__":
    tilebook.main(__file__)
