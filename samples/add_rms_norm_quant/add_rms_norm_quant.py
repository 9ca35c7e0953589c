"""total = x + residual, then RMSNorm of the total, then each row as int8 values with one fp32 scale.

You will learn how to fuse operators: what lies between them stays in the buffer, and one kernel has three outputs.
"""

import pypto
import torch
from torch import Tensor

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    chip,
    from_fp32,
    round_up,
    split_rows,
    spread_rows,
    to_fp32,
    tunable,
    wait_for,
)

ROWS = [pypto.DYNAMIC, pypto.STATIC]
LARGEST = 127.0  # EDIT: the integer that a row's largest magnitude becomes.
LIFT = 2.0**50  # raises subnormal products to normal ones, and changes no digit of any
SMALLEST = torch.finfo(torch.float32).smallest_normal


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def add_rms_norm_quant_kernel(
    x: pypto.Tensor(ROWS),
    residual: pypto.Tensor(ROWS),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    values: pypto.Tensor(ROWS),
    scale: pypto.Tensor(ROWS),  # a column
    total: pypto.Tensor(ROWS),
    eps: float,
    tiling: Tiling,
):
    """In 16 bits it reads 4 bytes and writes 3 for each element. As three operators, they would move 13."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, round_up(tiling.tile_columns, 32))  # 32 bytes of int8
    pypto.experimental.set_operation_options(combine_axis=width > 1)  # use a column without widening it first

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # a block's tiles make one task, so they share one load of the weight
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]

        # 1. Add.
        left = pypto.view(x, shape, [row, 0], valid_shape=valid)
        right = pypto.view(residual, shape, [row, 0], valid_shape=valid)
        added = rounded_sum(left, right)

        # 2. Norm. The RMS cancels out of the values, so only the scale, one number for each row, is divided by it.
        block = added if x.dtype == pypto.DT_FP16 else added / row_scale(added, eps)  # fp16's squares all fit fp32
        rms = pypto.sqrt(pypto.sum(block * block, -1, True) / width + eps)
        # Left to itself, PyPTO would store every tile's sum first, and spill the tiles until their turn came again.
        pypto.assemble(from_fp32(wait_for(rms, added), total.dtype), [row, 0], total)

        # 3. Quantise. With LARGEST in the product, a value at half the peak is an exact tie.
        # EDIT: the formula.
        weighted = block * (to_fp32(weight) * (LARGEST * LIFT))
        step = pypto.amax(pypto.abs(weighted), -1, True) / LARGEST
        pypto.assemble(step / rms / (LARGEST * LIFT), [row, 0], scale)
        pypto.assemble(to_int8(weighted / pypto.maximum(step, SMALLEST)), [row, 0], values)  # a zero row stays zero


def rounded_sum(left: pypto.Tensor, right: pypto.Tensor) -> pypto.Tensor:
    """In fp32, but rounded to their dtype, so that the norm sees the very sum that the next layer will."""
    if left.dtype == pypto.DT_BF16:  # the chip cannot add in bf16
        return to_fp32(from_fp32(to_fp32(left) + to_fp32(right), left.dtype))
    return left + right if left.dtype == pypto.DT_FP32 else to_fp32(left + right)


def row_scale(block: pypto.Tensor, eps: float) -> pypto.Tensor:
    """1 for most rows. One past 1e9 is divided down, which keeps its norm, so that its products fit fp32."""
    size = pypto.amax(pypto.abs(block), -1, True)
    least = 1.0 if eps else pypto.clip(size * 1e9, SMALLEST, 1.0)  # with no eps, tiny squares must not vanish either
    return pypto.maximum(size * 1e-9, least)


def to_int8(tile: pypto.Tensor) -> pypto.Tensor:
    """Rounds to even, and saturates. The chip reaches int8 only from fp16, which would round a fraction twice."""
    to_even, saturate = pypto.CastMode.CAST_RINT, pypto.SaturationMode.ON
    whole = pypto.cast(tile, pypto.DT_INT16, to_even, saturate)
    return pypto.cast(pypto.cast(whole, pypto.DT_FP16), pypto.DT_INT8, to_even, saturate)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the bytes that are live for each element: three fp32 tiles, and the next two loads.
    return spread_rows(rows, width, chip.UB_SAFE_BYTES // (3 * 4 + 2 * dtype.itemsize), longest=22)


def launch(
    values: Tensor, scale: Tensor, total: Tensor, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> None:
    """PyPTO takes only contiguous tensors, so any other is copied. Past 2^31 elements, it takes several launches."""
    width, weight = len(weight), weight.contiguous()[None]
    matrices = [each.contiguous().view(scale.numel(), -1) for each in (x, residual, values, scale, total)]
    for x_rows, residual_rows, *outputs in split_rows(*matrices):
        tiling = choose_tiling(len(x_rows), width, x.dtype)
        add_rms_norm_quant_kernel(x_rows, residual_rows, weight, *outputs, float(eps), tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
