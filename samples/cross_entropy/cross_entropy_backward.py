"""The gradient of cross-entropy: (softmax(logits) - 1 at the target) times the gradient of the row's loss."""

import pypto
import torch

import tilebook
from tilebook.tiles import Tiling, from_fp32, split_rows, to_fp32

from .cross_entropy_tiling import choose_backward_tiling

MATRIX = [pypto.DYNAMIC, pypto.STATIC]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def cross_entropy_backward_kernel(
    logits: pypto.Tensor(MATRIX),
    places: pypto.Tensor(MATRIX),  # the target, counted from the start of each piece
    log_sums: pypto.Tensor(MATRIX),
    roundings: pypto.Tensor(MATRIX),
    grad_losses: pypto.Tensor(MATRIX),
    grad_logits: pypto.Tensor(MATRIX),
    tiling: Tiling,
):
    """The softmax is made again from the kept columns, so each logit is read once and its gradient written once."""
    (rows, classes), width = logits.shape, tiling.tile_columns

    for row in pypto.loop(0, rows, tiling.rows, name="rows", idx_name="row"):
        for piece in pypto.loop(places.shape[1], name="pieces", idx_name="piece"):
            pypto.set_pass_options(sg_set_scope=1)  # the tiles share one load of each column, so they make one task
            pypto.set_vec_tile_shapes(tiling.rows, 8)
            column, valid = [tiling.rows, 1], [pypto.min(rows - row, tiling.rows), 1]
            place = to_fp32(pypto.view(places, column, [row, piece], valid_shape=valid))
            log_sum = to_fp32(pypto.view(log_sums, column, [row, 0], valid_shape=valid))
            grad = to_fp32(pypto.view(grad_losses, column, [row, 0], valid_shape=valid))
            factor = grad / pypto.exp(pypto.view(roundings, column, [row, 0], valid_shape=valid))
            # A row whose target lies in another piece adds 0, to the nearest column of this one.
            nearest = pypto.minimum(pypto.maximum(place, 0.0), float(width - 1))
            at_target = pypto.where(pypto.eq(nearest - place, 0.0), grad * -1.0, 0.0)
            index = pypto.cast(nearest, pypto.DT_INT32, pypto.CastMode.CAST_RINT)

            pypto.set_vec_tile_shapes(tiling.tile_rows, width)
            at, real = [row, piece * width], [valid[0], pypto.min(classes - piece * width, width)]
            block = to_fp32(pypto.view(logits, [tiling.rows, width], at, valid_shape=real))
            # EDIT: the formula. A scatter changes one element of each row; a one-hot tile would cost three passes.
            result = pypto.scatter(pypto.exp(block - log_sum) * factor, 1, index, at_target, reduce="add")
            pypto.assemble(from_fp32(result, grad_logits.dtype), at, grad_logits)


def launch(
    grad_logits: torch.Tensor,
    grad_out: torch.Tensor,
    log_sums: torch.Tensor,
    roundings: torch.Tensor,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
) -> None:
    counted = (target != ignore_index)[:, None]
    grad = grad_out.float().reshape(-1, 1)
    # A choice and not a product: with every row ignored, a mean's gradient is 1 / 0.
    grad = torch.where(counted, grad / counted.sum() if reduction == "mean" else grad, 0.0)
    wanted = torch.where(counted, target[:, None].float(), 0.0)
    for part, classes, *rest in split_rows(logits.contiguous(), wanted, log_sums, roundings, grad, grad_logits):
        tiling = choose_backward_tiling(*part.shape, part.dtype)
        starts = torch.arange(0, part.shape[1], tiling.tile_columns, device=part.device)
        cross_entropy_backward_kernel(part, classes - starts, *rest, tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
