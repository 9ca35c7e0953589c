"""Softmax: y = exp(x - max(x)) / sum(exp(x - max(x))) along one axis.

You will learn how tiling decides the speed. The numbered steps are those of steps.py, which goes from naive to tuned.
"""

from collections.abc import Iterator

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, merge_tiles, split_rows, spread_rows, to_fp32, tunable

# EDIT: the bytes that are live for each element: two fp32 tiles, and half of one as amax's scratch.
TILE_ELEMENTS = min(chip.UB_SAFE_BYTES // (4 + 4 + 2), chip.REDUCE_TILE_BYTES // 4)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), tiling: Tiling
):
    """Each element is read once and written once. Five PyTorch operators would read it five times and write three."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)  # steps 1 and 2: whole rows, as many as fit
    merge_tiles(tiling.merge)  # step 3: a block's tiles make one task, so one loads while another is computed
    pypto.experimental.set_operation_options(combine_axis=width > 1)  # step 5: use a column without widening it first

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # or PyPTO 9.1 cuts a long formula into several tasks
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, shape, [row, 0], valid_shape=valid))  # step 4: one load serves both uses

        # Taking off the row's maximum leaves y as it is, and keeps exp from overflowing.
        largest = pypto.amax(block, -1, True)
        if tiling.merge > 1:  # widening this one column has PyPTO finish each merged tile in turn, so none spills
            largest = pypto.expand_clone(largest, shape, valid_shape=valid)
        # EDIT: the formula.
        shifted = block - largest
        powers = pypto.exp(shifted)
        total = pypto.sum(powers, -1, True)
        y = powers / total

        pypto.assemble(from_fp32(y, out.dtype), [row, 0], out)


@tunable
def choose_tiling(rows: int, width: int, dtype: torch.dtype) -> Space[Tiling]:
    """As many whole rows in a tile as fit, and as many tiles in a block as give each core one task."""
    naive = Tiling(rows=32, columns=width, tile_rows=4, tile_columns=64, merge=1)  # `tilebook bench` compares with it
    return spread_rows(rows, width, TILE_ELEMENTS, example=naive)


def along_rows(dim: int, out: torch.Tensor, *inputs: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """The tensors as contiguous matrices whose rows run along `dim`. Any axis but the last is moved there by a copy."""
    out, *moved = (torch.atleast_1d(tensor).movedim(dim, -1) for tensor in (out, *inputs))
    result = out if out.is_contiguous() else out.new_empty(out.shape)
    matrices = [tensor.contiguous().view(-1, out.shape[-1]) for tensor in (result, *moved)]
    yield from split_rows(*matrices)  # once, unless they are past 2^31 elements
    if result is not out:
        out.copy_(result)


def launch(out: torch.Tensor, x: torch.Tensor, dim: int) -> None:
    for out_rows, x_rows in along_rows(dim, out, x):
        softmax_kernel(x_rows, out_rows, choose_tiling(*x_rows.shape, x.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
