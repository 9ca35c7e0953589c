"""What rope's kernel is compiled for, and how its work is cut up."""

import dataclasses
from collections.abc import Iterator

import torch

from tilebook.tiles import Space, as_rows, ceil_div, chip, split_rows, tunable, waves

TASK_TOKENS = 20  # what a task and its instructions cost whatever their size, in tokens' worth of work
TILE_COLUMNS = 256  # at least, so that a load takes 512 bytes or more from each token's row
MOST_COLUMNS = 2040  # of a slice of any wider tile, the chip computes only the first 64 columns
WIDEST_HEAD = 640  # that fits the buffer in either pairing


@dataclasses.dataclass(frozen=True)
class Form:
    dim: int  # a head's columns
    interleaved: bool
    q_start: int  # the columns at which the heads start, where q and k are slices of one projection
    k_start: int


@dataclasses.dataclass(frozen=True)
class RopeTiling:
    tokens: int  # in a block, which is one task
    tile_heads: int  # in a tile, which has all the block's tokens
    unroll: int = 1  # blocks that count as one iteration, since PyPTO hands out only 128 of those at a time


@tunable(dynamic=2)
def choose_tiling(sequences: int, positions: int, dim: int, interleaved: bool, dtype: torch.dtype) -> Space[RopeTiling]:
    """The block that ends soonest, given that no block spans two sequences; then as many heads as fit beside it."""

    def most_heads(tokens: int) -> int:
        # EDIT: the bytes that are live. For each element: its load, and in fp32 itself and its result. For each
        # column of one head: the two half-width tables, two products, and the transposed copies.
        for_each_head, once = dim * (dtype.itemsize + 4 + 4), dim * (4 + 4 + 16 * interleaved)
        return min((chip.UB_SAFE_BYTES // tokens - once) // for_each_head, 32 if dim <= 64 else MOST_COLUMNS // dim)

    # A transposed block has a column for each token, and those come in eights.
    sizes = (8, 16, 24, 32) if interleaved else (1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 36, 44)
    tilings = [RopeTiling(tokens=tokens, tile_heads=most_heads(tokens)) for tokens in sizes if most_heads(tokens) > 0]

    # Each tiling is a compile, so the rule has three blocks at most. The chip transposes 16 tokens at a time.
    wide = [tiling for tiling in tilings if tiling.tile_heads * dim >= TILE_COLUMNS] or tilings
    few = [tiling for tiling in wide[:-1] if tiling.tokens in ((16,) if interleaved else (8, 24))] + wide[-1:]
    few += [dataclasses.replace(wide[-1], unroll=unroll) for unroll in (2, 3)]

    def cost(tiling: RopeTiling) -> int:
        return waves(sequences * ceil_div(positions, tiling.tokens), tiling.unroll) * (tiling.tokens + TASK_TOKENS)

    return Space(
        rule=min(few, key=cost),
        others=sorted(dict.fromkeys(tilings + few), key=cost),
        vary={"tokens": sizes, "tile_heads": (1, 2, 3, 4, 6, 8, 16, 32), "unroll": (1, 2, 3)},
        fits=lambda t: t.tile_heads <= most_heads(t.tokens) and not (interleaved and t.tokens % 8),
        small=RopeTiling(tokens=8 if interleaved else 4, tile_heads=2, unroll=2),
    )


def as_launches(
    q: torch.Tensor,
    k: torch.Tensor,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> Iterator[tuple[tuple[torch.Tensor, ...], Form, RopeTiling]]:
    """The kernel's arguments, with a matrix for each tensor. Usually this yields once."""
    # A kernel takes no empty tensor, so one with no heads is replaced by the other, with a result that nobody reads.
    q, q_out = (q, q_out) if q.numel() else (k, torch.empty_like(k_out))
    k, k_out = (k, k_out) if k.numel() else (q, torch.empty_like(q_out))
    (q_rows, q_start), (k_rows, k_start) = (as_rows(x, x.shape[2] * x.shape[3]) for x in (q, k))
    form = Form(q.shape[3], bool(interleaved), q_start, k_start)
    matrices = [q_rows, k_rows, q_out.view(len(q_rows), -1), k_out.view(len(k_rows), -1)]
    tables = [table.contiguous().flatten(0, -2) for table in (cos, sin)]
    # What may be too large for one launch goes a sequence at a time, and split_rows cuts those further.
    step = len(tables[0] if max(map(torch.numel, matrices)) > chip.MAX_ELEMENTS // 2 else q_rows)
    for part in zip(*(matrix.split(step) for matrix in matrices), strict=True):
        for pieces in split_rows(*part, *tables):
            tokens, positions = len(pieces[0]), len(pieces[-1])
            yield pieces, form, choose_tiling(tokens // positions, positions, form.dim, form.interleaved, q.dtype)
