"""sum = x + residual, then RMSNorm of the sum, then each row as int8 values with one fp32 scale."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, round_up, split_rows, spread_rows, to_fp32, tunable

ROWS = [pypto.DYNAMIC, pypto.STATIC]
SMALLEST = torch.finfo(torch.float32).smallest_normal


def rounded_sum(left: pypto.Tensor, right: pypto.Tensor) -> pypto.Tensor:
    """In fp32, but rounded to their dtype, so that the norm sees the very sum that the next layer will."""
    if left.dtype == pypto.DT_BF16:  # the chip cannot add in bf16
        return to_fp32(from_fp32(to_fp32(left) + to_fp32(right), left.dtype))
    return left + right if left.dtype == pypto.DT_FP32 else to_fp32(left + right)


def to_int8(tile: pypto.Tensor) -> pypto.Tensor:
    """Rounds to even, and saturates. The chip reaches int8 only from fp16, which would round a fraction twice."""
    whole = pypto.cast(tile, pypto.DT_INT16, pypto.CastMode.CAST_RINT, pypto.SaturationMode.ON)
    return pypto.cast(
        pypto.cast(whole, pypto.DT_FP16), pypto.DT_INT8, pypto.CastMode.CAST_RINT, pypto.SaturationMode.ON
    )


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def add_rms_norm_quant_kernel(
    x: pypto.Tensor(ROWS),
    residual: pypto.Tensor(ROWS),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    values: pypto.Tensor(ROWS),
    scale: pypto.Tensor(ROWS),
    total: pypto.Tensor(ROWS),
    eps: float,
    tiling: Tiling,
):
    """In 16 bits it reads 4 bytes and writes 3 for each element. As three operators, they would move 13."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, round_up(tiling.tile_columns, 32))  # 32 bytes of int8
    pypto.experimental.set_operation_options(combine_axis=True)  # use a column without widening it to a tile

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share one load of the weight, so they make one task
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]
        left = pypto.view(x, shape, [row, 0], valid_shape=valid)
        right = pypto.view(residual, shape, [row, 0], valid_shape=valid)
        block = rounded_sum(left, right)
        rms = pypto.sqrt(pypto.sum(block * block, -1, True) / width + eps)
        # PyPTO makes a task's cheapest outputs first: it would add all the tiles, and spill them until their turn
        # came. So the sum is stored times a 1 that has to wait for the RMS, and each tile is finished in one go.
        one = pypto.where(pypto.gt(rms, 0.0), 1.0, 1.0)
        pypto.assemble(from_fp32(block * one, total.dtype), [row, 0], total)

        # EDIT: the formula. The RMS cancels out of the values, so only the scale, one number a row, is divided by it.
        weighted = block * (to_fp32(weight) * 127.0)
        peak = pypto.amax(pypto.abs(weighted), -1, True) / 127.0
        pypto.assemble(peak / rms / 127.0, [row, 0], scale)
        pypto.assemble(to_int8(weighted / pypto.maximum(peak, SMALLEST)), [row, 0], values)  # a zero row stays zero


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the bytes that are live for each element: three fp32 tiles, and the next two loads.
    return spread_rows(rows, width, chip.UB_SAFE_BYTES // (3 * 4 + 2 * dtype.itemsize), longest=22)


def launch(
    values: torch.Tensor,
    scale: torch.Tensor,
    total: torch.Tensor,
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
) -> None:
    width = x.shape[-1]
    matrices = [tensor.contiguous().view(scale.numel(), -1) for tensor in (x, residual, values, scale, total)]
    for x_rows, residual_rows, *outputs in split_rows(*matrices):
        tiling = choose_tiling(len(x_rows), width, x.dtype)
        add_rms_norm_quant_kernel(x_rows, residual_rows, weight.contiguous()[None], *outputs, float(eps), tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
