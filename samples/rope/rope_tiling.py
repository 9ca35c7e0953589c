"""What rope's kernel is compiled for, and how its work is cut up."""

import dataclasses

import torch

from tilebook.tiles import Space, UnsupportedError, ceil_div, chip, tunable

TASK_TOKENS = 20  # what a task and its instructions cost whatever their size, in tokens' worth of work
BATCH = 128  # PyPTO hands out this many iterations, and waits for them all before the next
TILE_COLUMNS = 256  # at least, so that a load takes 512 bytes or more from each token's row


@dataclasses.dataclass(frozen=True)
class Form:
    dim: int  # a head's columns
    interleaved: bool
    backward: bool = False


@dataclasses.dataclass(frozen=True)
class RopeTiling:
    tokens: int  # in a block, which is one task
    tile_heads: int  # in a tile, which has all the block's tokens
    unroll: int = 1  # blocks that count as one iteration, so that a batch has more of them


@tunable(dynamic=2)
def choose_tiling(sequences: int, positions: int, dim: int, interleaved: bool, dtype: torch.dtype) -> Space[RopeTiling]:
    """The block that ends soonest, given that no block spans two sequences; then as many heads as fit beside it."""

    def most_heads(tokens: int) -> int:
        # EDIT: the bytes that are live. For each element: its load, and in fp32 itself and its result. For each
        # column of one head: the two half-width tables, two products, and the transposed copies.
        for_each_head, once = dim * (dtype.itemsize + 4 + 4), dim * (4 + 4 + 16 * interleaved)
        return min((chip.UB_SAFE_BYTES // tokens - once) // for_each_head, 32)

    # A transposed block has a column for each token, and those come in eights.
    sizes = (8, 16, 24, 32) if interleaved else (1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 36, 44)
    tilings = [RopeTiling(tokens, most_heads(tokens)) for tokens in sizes if most_heads(tokens) > 0]
    if not tilings:
        raise UnsupportedError(f"rope: a head of {dim:,} columns does not fit a core's buffer. Use smaller heads.")

    tilings += [dataclasses.replace(tiling, unroll=unroll) for unroll in (2, 3) for tiling in tilings[-2:]]

    def cost(tiling: RopeTiling) -> int:
        cores, batch = chip.current().vector_cores, BATCH * tiling.unroll
        batches, rest = divmod(sequences * ceil_div(positions, tiling.tokens), batch)
        return (batches * ceil_div(batch, cores) + ceil_div(rest, cores)) * (tiling.tokens + TASK_TOKENS)

    return Space(
        rule=min([t for t in tilings if t.tile_heads * dim >= TILE_COLUMNS] or tilings, key=cost),
        others=sorted(tilings, key=cost),
        vary={"tokens": sizes, "tile_heads": (1, 2, 3, 4, 6, 8, 16, 32), "unroll": (1, 2, 3)},
        fits=lambda t: t.tile_heads <= most_heads(t.tokens) and not (interleaved and t.tokens % 8),
        small=RopeTiling(8 if interleaved else 4, 2, 2),
    )
