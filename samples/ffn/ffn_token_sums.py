"""A parameter's gradient: a sum over all tokens, on the cube unit.

One core adds up each tile of the result, in order and in fp32, so every run gives the same bits.
"""

import pypto
import torch

from tilebook.tiles import CubeTiling, Space, cube_depths, depth_block, from_fp32, merge_tiles, spread_matmul, tunable


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": 120})
def token_sum_kernel(
    a: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    b: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    earlier: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    most_tokens: int,
    scale: float,
    has_earlier: bool,
    tiling: CubeTiling,
):
    tokens, height = a.shape
    width = b.shape[1]
    depths = cube_depths(tiling.tile_rows, tiling.tile_columns, most_tokens, pypto.bytes_of(a.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.tile_rows] * 2, depths, [tiling.tile_columns] * 2)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, height, tiling.rows, idx_name="row"):
            valid = [pypto.min(height - row, tiling.rows), pypto.min(width - column, tiling.columns)]
            left = pypto.view(a, [most_tokens, tiling.rows], [0, row], valid_shape=[tokens, valid[0]])
            right = pypto.view(b, [most_tokens, tiling.columns], [0, column], valid_shape=[tokens, valid[1]])
            if scale == 1.0 and not has_earlier:  # the cube unit rounds as it stores, and no vector core runs
                total = pypto.matmul(left, right, out.dtype, a_trans=True)
            else:
                pypto.set_vec_tile_shapes(16, tiling.tile_columns)
                merge_tiles(tiling.tile_rows // 16)
                total = pypto.matmul(left, right, pypto.DT_FP32, a_trans=True) * scale
                if has_earlier:
                    total = total + pypto.view(earlier, [tiling.rows, tiling.columns], [row, column], valid_shape=valid)
                total = from_fp32(total, out.dtype)
            pypto.assemble(total, [row, column], out)


@tunable
def choose_sum_tiling(most_tokens: int, height: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    return spread_matmul(height, depth_block(most_tokens), width, dtype.itemsize)


def sum_over_tokens(out: torch.Tensor | None, a: torch.Tensor | None, b: torch.Tensor, scale: float = 1.0) -> None:
    """out = scale * a.T @ b. With no `a`, that is the sum of each column of `b`."""
    if out is None or out.numel() == 0:
        return
    a = b.new_ones(len(b), 1) if a is None else a
    out, most, earlier = out.view(a.shape[1], b.shape[1]), depth_block(len(b)), None
    tiling = choose_sum_tiling(most, *out.shape, b.dtype)
    for first in range(0, len(b), most):  # a view has a static size, so very many tokens take several launches
        total = out if first + most >= len(b) else torch.empty_like(out, dtype=torch.float32)
        start = b.new_empty(1, 16) if earlier is None else earlier
        tokens = slice(first, first + most)
        token_sum_kernel(a[tokens], b[tokens], start, total, most, scale, earlier is not None, tiling)
        earlier = total
