"""The gradient of cross-entropy: (softmax(logits) - 1 at the target) times the gradient of the row's loss.

You will learn the other way to reach an element by its index: compare the index with every column's number.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    ceil_div,
    chip,
    from_fp32,
    merge_tiles,
    round_up,
    split_rows,
    to_fp32,
    tunable,
    waves,
)

from .cross_entropy import classes_last

ROWS = [pypto.DYNAMIC, pypto.STATIC]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def cross_entropy_backward_kernel(
    logits: pypto.Tensor(ROWS),
    grad_logits: pypto.Tensor(ROWS),
    targets: pypto.Tensor(ROWS),  # this and the next three are columns in fp32
    largests: pypto.Tensor(ROWS),
    totals: pypto.Tensor(ROWS),
    grad_losses: pypto.Tensor(ROWS),
    numbers: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # one row: 0, 1, 2, ...
    tiling: Tiling,
):
    """The softmax is made again from the kept columns, so each logit is read once and its gradient written once."""
    (rows, classes), width = logits.shape, tiling.tile_columns
    pypto.set_vec_tile_shapes(tiling.tile_rows, width)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=True)  # use a column without widening it first

    for row in pypto.loop(0, rows, tiling.rows, name="rows", idx_name="row"):
        for first in pypto.loop(0, classes, tiling.columns, name="columns", idx_name="first"):
            pypto.set_pass_options(sg_set_scope=1)  # the pieces share one load of each column, so they make one task
            shape, valid = [tiling.rows, width], pypto.min(rows - row, tiling.rows)
            target = to_fp32(pypto.view(targets, [tiling.rows, 1], [row, 0], valid_shape=[valid, 1]))
            largest = to_fp32(pypto.view(largests, [tiling.rows, 1], [row, 0], valid_shape=[valid, 1]))
            total = to_fp32(pypto.view(totals, [tiling.rows, 1], [row, 0], valid_shape=[valid, 1]))
            grad = to_fp32(pypto.view(grad_losses, [tiling.rows, 1], [row, 0], valid_shape=[valid, 1]))
            # How far each column of the block's first piece lies from its row's target.
            own_numbers = pypto.view(numbers, [1, width], [0, first])
            distance = pypto.expand_clone(own_numbers, shape, valid_shape=[valid, width]) - target

            for step in range(0, tiling.columns, width):
                at = [row, pypto.min(first + step, classes - 1)]  # even an empty view must start inside its tensor
                real = [valid, pypto.max(pypto.min(classes - first - step, width), 0)]
                piece = to_fp32(pypto.view(logits, shape, at, valid_shape=real))
                # EDIT: the formula.
                result = (pypto.exp(piece - largest) / total + minus_one_at_zero(distance + float(step))) * grad
                pypto.assemble(from_fp32(result, grad_logits.dtype), at, grad_logits)


def minus_one_at_zero(whole: pypto.Tensor) -> pypto.Tensor:
    """-1 where a whole number is 0, and 0 elsewhere. PyPTO 0.2.0's scatter leaves a flag set that may hang a core."""
    return pypto.minimum(pypto.abs(whole), 1.0) - 1.0


@tunable
def choose_backward_tiling(rows: int, classes: int, dtype: torch.dtype) -> Space[Tiling]:
    """A block is a run of tiles side by side. They are tall, so that one load of the columns serves many of them."""
    # EDIT: the bytes that are live for each element: the distance, the piece, two steps in fp32, and three in transit.
    elements = chip.UB_SAFE_BYTES // (4 * 4 + 3 * dtype.itemsize)
    pieces = ceil_div(classes, 512)
    width = round_up(ceil_div(classes, pieces), 16)
    height = min(elements // width, chip.REDUCE_TILE_ROWS) // 8 * 8

    def tiling(most: int) -> Tiling:
        run = ceil_div(pieces, ceil_div(pieces, most))  # equal runs, so that none is nearly empty
        runs = most // run if run == pieces else 1  # one above another, where a whole row of tiles is short
        return Tiling(rows=runs * height, columns=run * width, tile_rows=height, tile_columns=width, merge=runs)

    def cost(t: Tiling) -> int:
        """In tiles. Beyond its work, a task costs one, and the columns of each run cost three."""
        return waves(ceil_div(rows, t.rows) * ceil_div(classes, t.columns)) * (t.merge * (t.columns // width + 3) + 1)

    return Space(
        rule=min(map(tiling, (6, 16, 28)), key=cost),  # three sizes only, as each is a compile
        others=sorted(dict.fromkeys(map(tiling, range(1, 33))), key=cost),
        fits=lambda t: t.tile_rows * t.tile_columns <= elements and t.columns % t.tile_columns == 0,
        small=tiling(3),
    )


def as_columns(
    grad_out: torch.Tensor, target: torch.Tensor, classes: int, ignore_index: int, reduction: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's target, and the gradient of its loss. That is NaN, as the loss is, if there is no such class."""
    counted, exists = target != ignore_index, (target >= 0) & (target < classes)
    grad = grad_out.float() / counted.sum() if reduction == "mean" else grad_out.float()
    # A choice and not a product: with every row ignored, a mean's gradient is 1 / 0.
    grad = torch.where(counted, torch.where(exists, grad, torch.nan), 0.0)
    return target.float().contiguous().view(-1, 1), grad.contiguous().view(-1, 1)


def launch(
    grad_logits: torch.Tensor, grad_out: torch.Tensor, largests: torch.Tensor, totals: torch.Tensor,
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: str,
) -> None:  # fmt: skip
    if not target.numel():
        return
    logits, grad_logits = classes_last(logits).contiguous(), classes_last(grad_logits)
    classes = logits.shape[-1]
    result = grad_logits if grad_logits.is_contiguous() else logits.new_empty(logits.shape)
    targets, grads = as_columns(grad_out, target, classes, ignore_index, reduction)
    for part in split_rows(logits.view(-1, classes), result.view(-1, classes), targets, largests, totals, grads):
        tiling = choose_backward_tiling(len(part[0]), classes, logits.dtype)
        numbers = torch.arange(round_up(classes, tiling.columns), dtype=torch.float32, device=logits.device)
        cross_entropy_backward_kernel(*part, numbers[None], tiling)
    if result is not grad_logits:
        grad_logits.copy_(result)


if __name__ == "__main__":
    tilebook.main(__file__)
