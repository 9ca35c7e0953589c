"""PReLU: y = x where x > 0, else weight * x, with a weight for each channel.

You will learn how to broadcast. PyPTO does so along one axis only, so the host views every layout as a matrix that has
a weight for each row, or one for each column.
"""

from collections.abc import Iterator
from dataclasses import replace

import pypto
import torch
from torch import Tensor

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    UnsupportedError,
    ceil_div,
    chip,
    from_fp32,
    in_memory_order,
    merge_tiles,
    round_up,
    split_rows,
    spread_elements,
    to_fp32,
    tunable,
)

NARROW = 256  # columns of a tall tile: 512 bytes in 16 bits, which memory still moves at full speed


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def prelu_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # [1, columns] if by_column, else [rows, 1]
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    by_column: bool,
    tiling: Tiling,
):
    """Each element is read once and written once."""
    rows, columns = out.shape
    shape = [tiling.rows, tiling.columns]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            pypto.set_pass_options(sg_set_scope=1)  # tiles that share a load of weights stay in one task
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            block = pypto.view(x, shape, [row, column], valid_shape=valid)
            # The weights' view has an axis of 1, along which the multiplication repeats it.
            if by_column:
                slope = pypto.view(weight, [1, tiling.columns], [0, column], valid_shape=[1, valid[1]])
            else:
                slope = pypto.view(weight, [tiling.rows, 1], [row, 0], valid_shape=[valid[0], 1])
            y = formula(to_fp32(block), to_fp32(slope))
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


def formula(x: pypto.Tensor, slope: pypto.Tensor) -> pypto.Tensor:
    # EDIT: the formula. A select is exact and keeps NaN and -0; max(x, 0) + slope * min(x, 0) would not.
    return pypto.where(pypto.gt(x, 0.0), x, x * slope)


def with_weights(weight: Tensor, out: Tensor, *inputs: Tensor) -> Iterator[tuple[Tensor, bool, list[Tensor]]]:
    """The weights, `by_column`, and `out` and `inputs` as matrices. It yields once, unless they pass 2^31 elements."""
    if out.element_size() == 1:
        raise UnsupportedError(
            f"prelu: Ascend A2 and A3 have no {out.dtype} arithmetic. Cast to bf16, or use a CUDA GPU."
        )
    weight, channels = weight.contiguous().view(-1), weight.numel()
    # How many neighbours in memory lie in one channel: H * W for [N, C, H, W], and 1 for channels_last.
    run = out.stride(min(1, out.dim() - 1)) if channels > 1 else 1
    for pieces in split_rows(*(each.view(-1, channels * run) for each in in_memory_order(out, *inputs))):
        if channels == 1:  # one long row
            yield weight[:, None], False, [piece.view(1, -1) for piece in pieces]
        elif run == 1:  # a column for each channel
            yield weight[None], True, list(pieces)
        else:  # a row for each plane of each image
            yield weight.repeat(len(pieces[0]))[:, None], False, [piece.view(-1, run) for piece in pieces]


@tunable
def choose_tiling(size: int, width: int, by_column: bool, dtype: torch.dtype) -> Space[Tiling]:
    """`width` is 0 for a tensor that is one flat row."""
    # EDIT: the live bytes for each element: x, the product and the result in fp32, a byte of mask, and the next load.
    live_bytes = 3 * 4 + 1 + dtype.itemsize
    if by_column and not 0 < width <= 2048:  # a long row of weights is a tile in itself
        live_bytes += 4 + dtype.itemsize
    elements = chip.UB_SAFE_BYTES // live_bytes
    space = spread_elements(size, width, elements)
    return space if by_column or width <= NARROW else replace(space, rule=in_tall_tiles(space.rule, elements))


def in_tall_tiles(block: Tiling, elements: int) -> Tiling:
    """A load of a few weights costs almost as much as a whole tile's. Tall tiles lie side by side, and share one."""
    down = ceil_div(block.rows, elements // NARROW)
    tile_rows = ceil_div(block.rows, down)
    across = ceil_div(block.columns, elements // tile_rows // 16 * 16)
    tile_columns = round_up(ceil_div(block.columns, across), 16)
    return replace(block, tile_rows=tile_rows, tile_columns=tile_columns, merge=down * across)


def launch(out: Tensor, x: Tensor, weight: Tensor) -> None:
    for weights, by_column, (out_matrix, x_matrix) in with_weights(weight, out, x):
        rows, width = out_matrix.shape
        tiling = choose_tiling(rows * width, width if rows > 1 else 0, by_column, x.dtype)
        prelu_kernel(x_matrix, weights, out_matrix, by_column, tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
