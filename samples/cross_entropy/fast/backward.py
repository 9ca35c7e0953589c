"""The gradient of contiguous logits of [batch, classes, ...], with no copy."""

import pypto
import torch

from tilebook.tiles import Space, Tiling, chip, from_fp32, merge_tiles, to_fp32, tunable

from .. import cross_entropy_backward as plain
from .forward import MATRIX, down_columns, goes_down_columns


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def down_columns_backward_kernel(
    logits: pypto.Tensor(MATRIX),
    grad_logits: pypto.Tensor(MATRIX),
    targets: pypto.Tensor(MATRIX),  # this and the next three have a row for each example
    largests: pypto.Tensor(MATRIX),
    totals: pypto.Tensor(MATRIX),
    grad_losses: pypto.Tensor(MATRIX),
    numbers: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # a tile whose rows hold 0, 1, 2, ...
    tiling: Tiling,
):
    (examples, positions), classes, width = targets.shape, tiling.rows, tiling.columns
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for example in pypto.loop(examples, name="examples", idx_name="example"):
        for column in pypto.loop(0, positions, width, name="columns", idx_name="column"):
            pypto.set_pass_options(sg_set_scope=1)
            at, valid = [example, column], pypto.min(positions - column, width)
            target = to_fp32(pypto.view(targets, [1, width], at, valid_shape=[1, valid]))
            largest = to_fp32(pypto.view(largests, [1, width], at, valid_shape=[1, valid]))
            total = to_fp32(pypto.view(totals, [1, width], at, valid_shape=[1, valid]))
            grad = to_fp32(pypto.view(grad_losses, [1, width], at, valid_shape=[1, valid]))
            height = min(tiling.tile_rows, classes)
            distance = pypto.view(numbers, [height, width], [0, 0], valid_shape=[height, valid]) - target
            for start in range(0, classes, tiling.tile_rows):
                height, corner = min(tiling.tile_rows, classes - start), [example * classes + start, column]
                if start > 0 and height < tiling.tile_rows:  # the last piece may need a shorter one
                    distance = pypto.view(numbers, [height, width], [0, 0], valid_shape=[height, valid]) - target
                piece = to_fp32(pypto.view(logits, [height, width], corner, valid_shape=[height, valid]))
                # EDIT: the formula.
                result = (pypto.exp(piece - largest) / total + plain.minus_one_at_zero(distance + float(start))) * grad
                pypto.assemble(from_fp32(result, grad_logits.dtype), corner, grad_logits)


@tunable(dynamic=0)
def choose_backward_column_tiling(classes: int, dtype: torch.dtype) -> Space[Tiling]:
    # The live bytes for each element: the distance, three rows spread out, the piece, two steps, and three in transit.
    return down_columns(classes, chip.UB_SAFE_BYTES // (7 * 4 + 3 * dtype.itemsize))


def launch(
    grad_logits: torch.Tensor, grad_out: torch.Tensor, largests: torch.Tensor, totals: torch.Tensor,
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: str,
) -> None:  # fmt: skip
    if not goes_down_columns(logits):
        return plain.launch(grad_logits, grad_out, largests, totals, logits, target, ignore_index, reduction)
    examples, classes = logits.shape[:2]
    tiling = choose_backward_column_tiling(classes, logits.dtype)
    targets, grads = plain.as_columns(grad_out, target, classes, ignore_index, reduction)
    numbers = torch.arange(tiling.tile_rows, dtype=torch.float32, device=logits.device)
    down_columns_backward_kernel(
        *(each.view(examples * classes, -1) for each in (logits, grad_logits)),
        *(each.view(examples, -1) for each in (targets, largests, totals, grads)),
        numbers[:, None].repeat(1, tiling.columns),
        tiling,
    )
