"""The gradients of grouped_linear. That of x is the same product, with each weight transposed.

You will learn how to sum over a number of rows that only the chip knows.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import chip, cube_depths, from_fp32, in_flight, split_sum

from .grouped_linear import multiply, rows_of
from .stacks import groups_in_a_launch
from .tile_sizes import SumTiling, choose_sum_tiling


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def weight_gradient_kernel(
    grad_y: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    ends: pypto.Tensor([pypto.STATIC]),
    out: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # the groups' gradients, one below another
    first: int,
    tiling: SumTiling,
):
    """grad_y.T @ x over each group's rows. They are summed in fp32 and in order, so every run gives the same bits."""
    (tokens, height), width = grad_y.shape, x.shape[1]
    rows, columns, depth = tiling.rows, tiling.tile_columns * tiling.tiles, tiling.depth
    depths = cube_depths(rows, tiling.tile_columns, depth, pypto.bytes_of(x.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([rows, rows], depths, [tiling.tile_columns] * 2)
    pypto.set_vec_tile_shapes(min(rows, 32), tiling.tile_columns)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.tiles}, cube_l1_reuse_setting={-1: 1})
    pypto.experimental.set_operation_options(combine_axis=False)

    for group in pypto.loop(out.shape[0] // height, idx_name="group"):
        start, end = rows_of(ends, first + group, tokens)
        for row in pypto.loop(0, height, rows, idx_name="row"):
            for column in pypto.loop(0, width, columns, idx_name="column"):
                valid = [pypto.min(height - row, rows), pypto.min(width - column, columns)]
                at = [group * height + row, column]
                total = pypto.tensor([rows, columns], pypto.DT_FP32)
                for token in pypto.loop(start, end, depth, idx_name="token"):
                    count = pypto.min(end - token, depth)
                    left = pypto.view(grad_y, [depth, rows], [token, row], valid_shape=[count, valid[0]])
                    right = pypto.view(x, [depth, columns], [token, column], valid_shape=[count, valid[1]])
                    if pypto.is_loop_begin(token):
                        if pypto.is_loop_end(token):  # most groups take one step, which needs no vector core
                            pypto.assemble(pypto.matmul(left, right, out.dtype, a_trans=True), at, out)
                        else:
                            total[:] = pypto.matmul(left, right, pypto.DT_FP32, a_trans=True)
                    else:
                        summed = pypto.matmul(left, right, pypto.DT_FP32, a_trans=True) + total
                        if pypto.is_loop_end(token):
                            pypto.assemble(from_fp32(summed, out.dtype), at, out)
                        else:
                            total[:] = summed
                # A loop that runs no times writes nothing. This one runs once for an empty group, and otherwise never.
                for _ in pypto.loop(1 - pypto.min(end - start, 1), idx_name="empty"):
                    pypto.assemble(pypto.full([rows, columns], 0.0, out.dtype, valid_shape=valid), at, out)


def weight_gradient(out: torch.Tensor, grad_y: torch.Tensor, x: torch.Tensor, ends: torch.Tensor) -> None:
    """One launch, unless a tensor is past the chip's 2^31 elements."""
    (groups, height, width), most = out.shape, groups_in_a_launch(out)
    for piece, total in split_sum(out, len(x), chip.MAX_ELEMENTS // max(height, width)):
        operands = grad_y[piece], x[piece].contiguous(), ends - piece.start if piece.start else ends.contiguous()
        tiling = choose_sum_tiling(len(operands[0]), groups, height, width, x.dtype)
        for first in range(0, groups, most):
            weight_gradient_kernel(*operands, total[first : first + most].view(-1, width), first, tiling)


def launch_grouped_linear(
    grad_x: torch.Tensor | None, grad_weight: torch.Tensor | None, grad_out: torch.Tensor, x: torch.Tensor,
    weight: torch.Tensor, ends: torch.Tensor,
) -> None:  # fmt: skip
    grad_y = grad_out.contiguous()
    if grad_x is not None:
        multiply(grad_x, grad_y, weight.mT, ends)
    if grad_weight is not None and weight.numel():
        weight_gradient(grad_weight, grad_y, x, ends)


if __name__ == "__main__":
    tilebook.main(__file__)
