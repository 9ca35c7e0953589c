"""The router of a mixture of experts: each token's k largest logits, as softmax weights and experts' numbers.

You will learn top-k, which sorts inside a tile and gives two results: the values, and the columns that they came from.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    UnsupportedError,
    chip,
    from_fp32,
    merge_tiles,
    round_up,
    split_rows,
    spread_rows,
    to_fp32,
    tunable,
    wait_for,
)

ROWS = [pypto.DYNAMIC, pypto.STATIC]
# EDIT: the bytes that are live for each logit: itself, its exponential, and four of the sort's (value, index) pairs.
TILE_ELEMENTS = chip.UB_SAFE_BYTES // (4 + 4 + 4 * 8)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def moe_gate_kernel(
    logits: pypto.Tensor(ROWS),
    weights: pypto.Tensor(ROWS),
    ids: pypto.Tensor(ROWS),
    renormalize: bool,
    tiling: Tiling,
):
    """Each logit is read once, and only k weights and ids are written for a token."""
    (tokens, experts), k = logits.shape, ids.shape[1]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    for token in pypto.loop(0, tokens, tiling.rows):
        valid = [pypto.min(tokens - token, tiling.rows), experts]
        block = to_fp32(pypto.view(logits, [tiling.rows, experts], [token, 0], valid_shape=valid))

        # Rank the logits, not the weights: exp rounds different logits to one weight, or to 0.
        top, chosen = pypto.topk(block, k)  # largest first; equal logits come in no promised order

        # EDIT: the formula.
        largest = pypto.amax(top, -1, True)
        powers = pypto.exp(top - largest)
        # To renormalize is to take the softmax of the chosen alone, so the others need no exponential.
        total = pypto.sum(powers if renormalize else pypto.exp(block - largest), -1, True)
        shares = powers / total

        pypto.assemble(from_fp32(shares, weights.dtype), [token, 0], weights)
        # PyPTO makes a task's cheapest output first: it would sort all the tiles, and spill them until their sums came.
        pypto.assemble(wait_for(shares, chosen), [token, 0], ids)


@tunable
def choose_tiling(tokens: int, experts: int, dtype: torch.dtype) -> Space[Tiling]:
    """Each tiling is a compile, so the usual token counts share three."""
    tokens = next((most for most in (128, 768, 2048) if tokens <= most), tokens)
    return spread_rows(tokens, round_up(experts, 32), TILE_ELEMENTS)  # the sort works on runs of 32


def launch(weights: torch.Tensor, ids: torch.Tensor, logits: torch.Tensor, k: int, renormalize: bool) -> None:
    experts = logits.shape[-1]
    if round_up(experts, 32) > TILE_ELEMENTS:
        raise UnsupportedError(
            f"moe_gate sorts a token's logits in one tile, which holds {TILE_ELEMENTS // 32 * 32:,} and not "
            f"{experts:,}. Route in two steps, or use torch.topk."
        )
    for rows in split_rows(logits.contiguous().view(-1, experts), weights.view(-1, k), ids.view(-1, k)):
        moe_gate_kernel(*rows, bool(renormalize), choose_tiling(len(rows[0]), experts, logits.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
