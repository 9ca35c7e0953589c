"""RMSNorm's gradients. With n = x / rms and s = grad * weight, x gets (s - n * mean(s * n)) / rms.

The weight gets the sum of grad * n over all rows. You will learn how to sum across tiles, which run in any order:
each writes the sum of its own rows, and a last loop adds those up.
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
    split_rows,
    spread_rows,
    sum_levels,
    sum_rows,
    summed_into,
    to_fp32,
    tunable,
    unrolled_loop,
)

from .rms_norm import row_scale


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rms_norm_backward_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    sums: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),  # scratch, with a row for each tile
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    eps: float,
    tiling: Tiling,
    levels: int,
):
    """x and grad are read once, and grad_x is written once."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=width > 1)

    # A sum down a whole block would keep all its tiles in the buffer, so each tile is viewed and summed alone.
    for tile in unrolled_loop(sums.shape[0], tiling.merge, "tiles"):
        pypto.set_pass_options(sg_set_scope=1)
        row = tile * tiling.tile_rows
        shape, valid = [tiling.tile_rows, width], [pypto.min(rows - row, tiling.tile_rows), width]
        block = to_fp32(pypto.view(x, shape, [row, 0], valid_shape=valid))
        upstream = to_fp32(pypto.view(grad, shape, [row, 0], valid_shape=valid))

        # EDIT: the formulas.
        scale = row_scale(block, eps)
        block = block / scale
        rms = pypto.sqrt(pypto.sum(block * block, -1, True) / width + eps)
        normed, weighted = block / rms, upstream * to_fp32(weight)
        for_x = (weighted - normed * (pypto.sum(weighted * normed, -1, True) / width)) / rms / scale
        for_weight = upstream * normed

        pypto.assemble(from_fp32(for_x, x.dtype), [row, 0], grad_x)
        pypto.assemble(pypto.sum(for_weight, 0, True), [tile, 0], sums)
    sum_rows(sums, grad_weight, levels)  # in a fixed order, so that every run gives the same bits


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the live bytes for each element: x, grad, the weight and two products in fp32, and three in transit.
    return spread_rows(rows, width, chip.UB_SAFE_BYTES // (5 * 4 + 3 * dtype.itemsize))


def launch(
    grad_x: torch.Tensor | None, grad_weight: torch.Tensor | None, grad_out: torch.Tensor, x: torch.Tensor,
    weight: torch.Tensor, eps: float,
) -> None:  # fmt: skip
    width = len(weight)
    grad_x = x.new_empty(x.shape) if grad_x is None else grad_x  # nobody needs it, but the kernel makes both
    pieces = list(split_rows(*(each.contiguous().view(-1, width) for each in (x, grad_out, grad_x))))
    for (x_rows, grad_rows, grad_x_rows), total in summed_into(grad_weight, weight, pieces):
        tiling = choose_tiling(len(x_rows), width, x.dtype)
        sums = x.new_empty((ceil_div(len(x_rows), tiling.tile_rows), width), dtype=torch.float32)
        rms_norm_backward_kernel(
            x_rows, grad_rows, weight.contiguous()[None], sums, grad_x_rows, total, float(eps), tiling,
            sum_levels(len(sums)),
        )  # fmt: skip


if __name__ == "__main__":
    tilebook.main(__file__)
