"""RMSNorm: y = x / sqrt(mean(x²) + eps) * weight, over the last axis.

You will learn the four steps of every PyPTO kernel: loop over blocks, view one, compute, and assemble the result.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, split_rows, spread_rows, to_fp32, tunable


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rms_norm_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a new row count needs no new compile; a new width does
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    eps: float,
    tiling: Tiling,
):
    """Each element is read once and written once. The weight is read once for each block."""
    rows, width = x.shape
    # PyPTO cuts every operation below into tiles of this shape, which is what a core's buffer holds at once.
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    pypto.experimental.set_operation_options(combine_axis=width > 1)  # divide by a column without widening it first

    # 1. Loop. The body is compiled once, with `row` as a symbol. Its iterations run side by side, one on each core.
    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # a block's tiles make one task, so they share one load of the weight

        # 2. View. A block's shape is fixed when it is compiled, but the last block may have fewer rows.
        # The valid shape says how many are really there, and nothing beyond it is loaded or stored.
        valid = [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, [tiling.rows, width], [row, 0], valid_shape=valid))

        # 3. Compute, in fp32. The chip's rsqrt is too coarse, so this divides by a sqrt.
        # EDIT: the formula.
        if x.dtype != pypto.DT_FP16:  # settled when it is compiled: fp16 has no value whose square overflows fp32
            block = block / row_scale(block, eps)
        rms = pypto.sqrt(pypto.sum(block * block, -1, True) / width + eps)
        y = block / rms * to_fp32(weight)

        # 4. Assemble: store the block at its place in the output.
        pypto.assemble(from_fp32(y, out.dtype), [row, 0], out)


def row_scale(block: pypto.Tensor, eps: float, axis: int = -1) -> pypto.Tensor:
    """1 for most rows. Squares overflow fp32 from 1e19, so a row past 1e14 is divided down, which keeps its y."""
    least = 1.0 if eps else 1e-37  # with no eps to hide them, tiny squares must not vanish either
    return pypto.minimum(pypto.maximum(pypto.amax(pypto.abs(block), axis, True) * 1e-14, least), 1e25)


def tile_elements(dtype: torch.dtype) -> int:
    # EDIT: the bytes that are live for each element: the block, its squares and the weight in fp32, and the next load.
    return chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    """As many whole rows in a tile as fit, and as many tiles in a block as keep all the cores busy."""
    return spread_rows(rows, width, tile_elements(dtype), coarse=True)  # few sizes of block, since each is a compile


def launch(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    """PyPTO takes only contiguous tensors, so any other is copied. Past 2^31 elements, it takes several launches."""
    width, weight = len(weight), weight.contiguous()[None]
    for x_rows, out_rows in split_rows(x.contiguous().view(-1, width), out.view(-1, width)):
        rms_norm_kernel(x_rows, weight, out_rows, float(eps), choose_tiling(len(x_rows), width, x.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
