"""The int8 layer: the cube unit sums exactly in int32, and the vector cores scale what it stored."""

import pypto
import torch

from tilebook.tiles import (
    CubeTiling,
    Space,
    UnsupportedError,
    ceil_div,
    chip,
    cube_depths,
    from_fp32,
    merge_tiles,
    on_each_row,
    round_up,
    split_rows,
    spread_matmul,
    tunable,
)

from .linear_general import as_stored, view_of

VECTOR_ELEMENTS = 8192  # in a vector tile, which is as wide as a cube tile, so that it waits for that one alone


# Only ten blocks that have temporaries are under way at once, unless this option allows more.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": 120})
def int8_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    x_scale: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight_scale: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    transposed: bool,
    has_bias: bool,
    tiling: CubeTiling,
):
    tokens, depth = x.shape
    width = out.shape[1]
    padded = round_up(depth, 32)
    depths = cube_depths(tiling.tile_rows, tiling.tile_columns, padded, 1, tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.tile_rows] * 2, depths, [tiling.tile_columns] * 2)
    vector_rows = min(VECTOR_ELEMENTS // tiling.tile_columns // 32 * 32, tiling.tile_rows)
    pypto.set_vec_tile_shapes(vector_rows, tiling.tile_columns)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(ceil_div(ceil_div(tiling.tile_rows, vector_rows) * tiling.merge, 2))  # two vector cores to a cube core

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, tokens, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(tokens - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = pypto.view(x, [tiling.rows, padded], [row, 0], valid_shape=[rows, depth])
            right = view_of(weight, transposed, [tiling.columns, padded], [column, 0], [columns, depth])
            y = pypto.cast(pypto.matmul(left, right, pypto.DT_INT32, b_trans=not transposed), pypto.DT_FP32)
            # EDIT: what follows the product. A broadcast goes along one axis, so the scales are applied in turn.
            y = y * pypto.view(x_scale, [tiling.rows, 1], [row, 0], valid_shape=[rows, 1])
            y = y * pypto.view(weight_scale, [1, tiling.columns], [0, column], valid_shape=[1, columns])
            if has_bias:
                y = y + on_each_row(pypto.view(bias, [1, tiling.columns], [0, column], valid_shape=[1, columns]), y)
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


@tunable
def choose_int8_tiling(tokens: int, depth: int, width: int) -> Space[CubeTiling]:
    return spread_matmul(tokens, depth, width, 1)


def multiply_int8(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    width, depth = weight.shape
    if depth > chip.MATMUL_DEPTH:
        raise UnsupportedError(
            f"quant_linear: the cube unit sums up to {chip.MATMUL_DEPTH:,} inputs, got {depth:,}. Split the layer."
        )
    if depth == 0:  # kernels take no empty tensors
        out[...] = 0 if bias is None else bias
        return
    stored, transposed = as_stored(weight)
    scale_row = weight_scale.contiguous()[None]
    bias_row = scale_row if bias is None else bias.contiguous()[None]  # a kernel's tensors cannot be None
    matrices = x.contiguous().view(-1, depth), x_scale.contiguous().view(-1, 1), out.view(-1, width)
    for x_rows, row_scales, out_rows in split_rows(*matrices):
        tiling = choose_int8_tiling(len(x_rows), depth, width)
        int8_kernel(x_rows, stored, row_scales, scale_row, bias_row, out_rows, transposed, bias is not None, tiling)
