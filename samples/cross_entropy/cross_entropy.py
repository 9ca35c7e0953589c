"""Cross-entropy: a row's loss is log(sum(exp(logits))) - logits[target]. No probability is ever stored."""

import pypto
import torch

import tilebook
from tilebook.tiles import Tiling, split_rows, to_fp32

from .cross_entropy_tiling import choose_tiling

ROWS = [pypto.DYNAMIC, pypto.STATIC]
# A finite floor for a maximum: a piece that is all -inf must add exp(-inf) = 0 to the sum, not exp(-inf + inf) = NaN.
LOWEST = torch.finfo(torch.float32).min


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def cross_entropy_kernel(
    logits: pypto.Tensor(ROWS),
    target: pypto.Tensor(ROWS),
    losses: pypto.Tensor(ROWS),
    log_sums: pypto.Tensor(ROWS),
    roundings: pypto.Tensor(ROWS),
    tiling: Tiling,
):
    """Each logit is read once, and three numbers are written for each row."""
    rows, classes = logits.shape

    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)  # one task, so that the running columns stay in its buffer
        valid = pypto.min(rows - row, tiling.rows)
        pypto.set_vec_tile_shapes(tiling.rows, 8)  # one load for all the block's targets
        wanted = to_fp32(pypto.view(target, [tiling.rows, 1], [row, 0], valid_shape=[valid, 1]))

        pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
        for start in range(0, classes, tiling.tile_columns):  # a Python loop, unrolled at compile time
            width = min(tiling.tile_columns, classes - start)
            piece = to_fp32(pypto.view(logits, [tiling.rows, width], [row, start], valid_shape=[valid, width]))
            found = pypto.gather(piece, 1, place_in_piece(wanted, start, width, classes))
            # `found` changes no maximum. It makes PyPTO gather now, and not spill every piece to gather at the end.
            own_largest = pypto.maximum(pypto.amax(piece, -1, True), pypto.maximum(found, LOWEST))
            own_total = pypto.sum(pypto.exp(piece - own_largest), -1, True)
            if start == 0:
                picked, largest, total = found, own_largest, own_total
            else:  # each sum was made with its own maximum, so it shrinks to fit the common one
                picked = pypto.where(pypto.ge(wanted, float(start)), found, picked)
                common = pypto.maximum(largest, own_largest)
                total = total * pypto.exp(largest - common) + own_total * pypto.exp(own_largest - common)
                largest = common

        log_total = pypto.log(total)
        pypto.assemble(largest - picked + log_total, [row, 0], losses)  # EDIT: the formula.
        log_sum = largest + log_total
        pypto.assemble(log_sum, [row, 0], log_sums)
        pypto.assemble(largest - log_sum + log_total, [row, 0], roundings)


def place_in_piece(wanted: pypto.Tensor, start: int, width: int, classes: int) -> pypto.Tensor:
    """Each target's index in the piece, or the nearest one. A class that does not exist stays out, for emu to name."""
    if start > 0:
        wanted = pypto.maximum(wanted - float(start), 0.0)
    if start + width < classes:
        wanted = pypto.minimum(wanted, float(width - 1))
    return pypto.cast(wanted, pypto.DT_INT32, pypto.CastMode.CAST_RINT)


def launch_keeping(
    out: torch.Tensor,
    log_sums: torch.Tensor,
    roundings: torch.Tensor,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
) -> None:
    """What takes one number for each row is too little to be worth a launch of ours, so PyTorch does it."""
    counted, losses = target != ignore_index, torch.empty_like(log_sums)
    wanted = torch.where(counted, target.float(), 0.0)  # the chip compares only floats
    if len(logits):
        for rows in split_rows(logits.contiguous(), wanted[:, None], losses, log_sums, roundings):
            cross_entropy_kernel(*rows, choose_tiling(*rows[0].shape, logits.dtype))
    loss = torch.where(counted, losses[:, 0], 0.0)
    out.copy_(loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.sum() / counted.sum())


def launch(out: torch.Tensor, logits: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: str) -> None:
    log_sums, roundings = (logits.new_empty(len(logits), 1, dtype=torch.float32) for _ in range(2))
    launch_keeping(out, log_sums, roundings, logits, target, ignore_index, reduction)


if __name__ == "__main__":
    tilebook.main(__file__)
