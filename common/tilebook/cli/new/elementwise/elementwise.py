import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, merge_tiles, spread_flat, to_fp32, tunable


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def kernel(
    x: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC]), out: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC]), tiling: Tiling
):
    pypto.set_vec_tile_shapes(1, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases
    for start in pypto.loop(0, x.shape[1], tiling.columns):  # the blocks run side by side, one on each core
        pypto.set_pass_options(sg_set_scope=1)  # or PyPTO 9.1 cuts a long formula into several tasks
        valid = [1, pypto.min(x.shape[1] - start, tiling.columns)]  # the last block may be short
        block = to_fp32(pypto.view(x, [1, tiling.columns], [0, start], valid_shape=valid))
        y = block / (pypto.abs(block) + 1.0)  # EDIT: the formula, in PyPTO.
        pypto.assemble(from_fp32(y, out.dtype), [0, start], out)


@tunable
def choose_tiling(size: int, dtype: torch.dtype) -> Space[Tiling]:
    return spread_flat(size, chip.UB_SAFE_BYTES // (4 * 4))  # room for 4 fp32 tiles; the check says if that is too few


def launch(out: torch.Tensor, x: torch.Tensor) -> None:
    kernel(x.contiguous().view(1, -1), out.view(1, -1), choose_tiling(x.numel(), x.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
