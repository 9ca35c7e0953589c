"""Softmax's gradient: y * (grad - sum(y * grad)).

y is made again from x, in fp32. That reads no more than a kept y would, and a 16-bit y has lost digits.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, merge_tiles, spread_rows, to_fp32, tunable

from .softmax import along_rows


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax_backward_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    tiling: Tiling,
):
    """x and grad are read once, and grad_x is written once."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=width > 1)

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, shape, [row, 0], valid_shape=valid))
        upstream = to_fp32(pypto.view(grad, shape, [row, 0], valid_shape=valid))

        powers = pypto.exp(block - pypto.amax(block, -1, True))
        y = powers / pypto.sum(powers, -1, True)
        # EDIT: the formula.
        for_x = y * (upstream - pypto.sum(y * upstream, -1, True))

        pypto.assemble(from_fp32(for_x, grad_x.dtype), [row, 0], grad_x)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the live bytes for each element: y, grad, a product and sum's scratch in fp32, and three in transit.
    return spread_rows(rows, width, chip.UB_SAFE_BYTES // (4 * 4 + 3 * dtype.itemsize))


def launch(grad_x: torch.Tensor, grad_out: torch.Tensor, x: torch.Tensor, dim: int) -> None:
    for grad_x_rows, x_rows, grad_rows in along_rows(dim, grad_x, x, grad_out):
        softmax_backward_kernel(x_rows, grad_rows, grad_x_rows, choose_tiling(*x_rows.shape, x.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
