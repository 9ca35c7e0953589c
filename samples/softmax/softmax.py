"""Softmax: y = exp(x - max(x)) / sum(exp(x - max(x))) along one axis."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, split_rows, spread_rows, to_fp32, tunable


# EDIT: the formula. The row count is DYNAMIC, so a new one needs no compile.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    tiling: Tiling,
):
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    # Merge a block's tiles into one task, so that one tile loads while the one before it is computed.
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: tiling.merge})
    # Divide by a column without first widening it to a whole tile.
    pypto.experimental.set_operation_options(combine_axis=True)

    for row in pypto.loop(0, rows, tiling.rows):  # iterations run side by side, one on each core
        # The block's shape is fixed; valid_shape says how much of the last one is real.
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, shape, [row, 0], valid_shape=valid))
        largest = pypto.amax(block, -1, True)
        if tiling.merge > 1:  # widening this one orders the merged tiles so that none spills out of the buffer
            largest = pypto.expand_clone(largest, shape, valid_shape=valid)
        powers = pypto.exp(block - largest)
        pypto.assemble(from_fp32(powers / pypto.sum(powers, -1, True), out.dtype), [row, 0], out)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def long_softmax_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    tiling: Tiling,
):
    """For rows longer than a tile: one pass finds the maximum and the sum together, and a second one writes."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: tiling.merge})
    pypto.experimental.set_operation_options(combine_axis=True)

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # both passes over a row stay in one task
        valid_rows = pypto.min(rows - row, tiling.rows)
        # A finite floor: a piece that is all -inf must add exp(-inf) = 0 to the sum, not exp(-inf + inf) = NaN.
        largest, total = torch.finfo(torch.float32).min, None
        for column in range(0, width, tiling.tile_columns):  # a Python loop, unrolled at compile time
            size = min(tiling.tile_columns, width - column)
            piece = to_fp32(pypto.view(x, [tiling.rows, size], [row, column], valid_shape=[valid_rows, size]))
            raised = pypto.maximum(pypto.amax(piece, -1, True), largest)
            added = pypto.sum(pypto.exp(piece - raised), -1, True)
            total = added if total is None else total * pypto.exp(largest - raised) + added
            largest = raised
        block = to_fp32(pypto.view(x, [tiling.rows, width], [row, 0], valid_shape=[valid_rows, width]))
        pypto.assemble(from_fp32(pypto.exp(block - largest) / total, out.dtype), [row, 0], out)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the bytes that are live for each element: two fp32 tiles, and half of one as amax's scratch.
    in_buffer = chip.UB_SAFE_BYTES // (4 + 4 + 2)
    in_reduction = chip.REDUCE_TILE_BYTES // 4
    return spread_rows(rows, width, min(in_buffer, in_reduction), example=Tiling(32, width, 4, 64, 1))


def launch(out: torch.Tensor, x: torch.Tensor, dim: int) -> None:
    """Kernels see contiguous matrices only, so any other axis is first moved to the end."""
    x, target = x.movedim(dim, -1).contiguous(), out.movedim(dim, -1)
    result = target if target.is_contiguous() else torch.empty_like(x)
    width = x.shape[-1] if x.dim() else 1
    for x_rows, out_rows in split_rows(x.view(-1, width), result.view(-1, width)):
        tiling = choose_tiling(len(x_rows), width, x.dtype)
        kernel = softmax_kernel if 4 * width <= chip.REDUCE_TILE_BYTES else long_softmax_kernel
        kernel(x_rows, out_rows, tiling)
    if result is not target:
        target.copy_(result)


if __name__ == "__main__":
    tilebook.main(__file__)
