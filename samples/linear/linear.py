"""A linear layer on the cube unit: y = x @ weight.T + bias."""

import pypto
import torch

import tilebook
from tilebook.tiles import CubeTiling, Space, chip, cube_depths, round_up, split_rows, spread_matmul, tunable

from .linear_general import multiply
from .linear_int8 import multiply_int8


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def linear_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    has_bias: bool,
    tiling: CubeTiling,
):
    tokens, depth = x.shape
    width = weight.shape[0]
    padded = round_up(depth, 16)  # the cube unit reads a view in squares of 16
    # A core sums one tile of the result in fp32. It walks along the depth, with large loads and small multiplications.
    depths = cube_depths(tiling.tile_rows, tiling.tile_columns, padded, pypto.bytes_of(x.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.tile_rows] * 2, depths, [tiling.tile_columns] * 2)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})

    # Columns go outside, so that the cores at work together read the same weights, and find them in the cache.
    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, tokens, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(tokens - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = pypto.view(x, [tiling.rows, padded], [row, 0], valid_shape=[rows, depth])
            right = pypto.view(weight, [tiling.columns, padded], [column, 0], valid_shape=[columns, depth])
            # EDIT: the formula. The sum starts at the bias and is rounded as it is stored, so no vector core runs.
            start = None
            if has_bias:
                start = {"bias_tensor": pypto.view(bias, [1, tiling.columns], [0, column], valid_shape=[1, columns])}
            y = pypto.matmul(left, right, out.dtype, b_trans=True, extend_params=start)
            pypto.assemble(y, [row, column], out)


@tunable
def choose_tiling(tokens: int, depth: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    return spread_matmul(tokens, depth, width, dtype.itemsize)


def launch_linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    width, depth = weight.shape
    out = out.view(-1, width)
    x = x.reshape(len(out), depth)
    fits = 0 < depth <= chip.MATMUL_DEPTH and weight.numel() <= chip.MAX_ELEMENTS
    if not (fits and x.is_contiguous() and weight.is_contiguous()):
        multiply(out, x, weight.t(), bias)
        return
    # The cube unit takes its bias in fp32. A kernel's tensors cannot be None, so an absent one gets a stand-in.
    bias_row = x.new_empty(1, 16) if bias is None else bias.float().contiguous()[None]
    for x_rows, out_rows in split_rows(x, out):
        tiling = choose_tiling(len(x_rows), depth, width, x.dtype)
        linear_kernel(x_rows, weight, bias_row, out_rows, bias is not None, tiling)


def launch_quant_linear(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> None:
    multiply_int8(out, x, weight, x_scale, weight_scale, bias)


if __name__ == "__main__":
    tilebook.main(__file__)
