"""RMSNorm: y = x / sqrt(mean(x²) + eps) * weight, over the last axis."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, as_boxes, chip, from_fp32, spread_rows, to_fp32, tunable

from .rms_norm_any_layout import in_any_layout
from .rms_norm_long import despite_overflow


# EDIT: the formula.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rms_norm_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    start: int,  # the column of `x` at which the rows start, if they have gaps between them
    eps: float,
    tiling: Tiling,
):
    rows, width = out.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # the tiles share one load of the weight, so they make one task
        valid = [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, [tiling.rows, width], [row, start], valid_shape=valid))
        rms = pypto.sqrt(pypto.sum(block * block, -1, True) / width + eps)  # the chip's rsqrt is too coarse
        rms = despite_overflow(rms, block, -1, width, x.dtype)
        pypto.assemble(from_fp32(block / rms * to_fp32(weight), out.dtype), [row, 0], out)


def tile_elements(dtype: torch.dtype) -> int:
    # EDIT: the bytes that are live for each element: the block, its squares, the weight, and the next load.
    return chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    return spread_rows(rows, width, tile_elements(dtype))


def launch(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    weight, eps = weight.contiguous(), float(eps)
    for box, (out_box, x_box) in as_boxes(-1, out, x):  # these are views: `x` is read where it lies
        *_, rows, width = box.sizes
        if box.is_rows and width <= tile_elements(x.dtype):
            tiling = choose_tiling(rows, width, x.dtype)
            rms_norm_kernel(x_box[0, 0], weight[None], out_box[0, 0], box.start[-1], eps, tiling)
        else:
            in_any_layout(out_box, x_box, weight, eps, box)


if __name__ == "__main__":
    tilebook.main(__file__)
