"""RMSNorm: y = x / sqrt(mean(x²) + eps) * weight, over the last axis."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, split_rows, spread_rows, to_fp32, tunable


# EDIT: the formula.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rms_norm_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    eps: float,
    tiling: Tiling,
):
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: tiling.merge})

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share one load of the weight, so they make one task
        valid = [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, [tiling.rows, width], [row, 0], valid_shape=valid))
        rms = pypto.sqrt(pypto.sum(block * block, -1, True) / width + eps)  # the chip's rsqrt is too coarse
        pypto.assemble(from_fp32(block / rms * to_fp32(weight), out.dtype), [row, 0], out)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the bytes that are live for each element: the block, its squares, the weight, and the next load.
    return spread_rows(rows, width, chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize))


def launch(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    width = x.shape[-1]
    for x_rows, out_rows in split_rows(x.contiguous().view(-1, width), out.view(-1, width)):
        tiling = choose_tiling(len(x_rows), width, x.dtype)
        rms_norm_kernel(x_rows, weight.contiguous()[None], out_rows, float(eps), tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
