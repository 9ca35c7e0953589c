"""All that is fixed when the kernel is compiled: the model's form, and the tile sizes that follow from it."""

from dataclasses import dataclass, replace

import pypto
import torch

from tilebook.tiles import L1_KB, Space, ceil_div, chip, cube_tile_fits, round_up, tunable

MOST_ROWS = 64  # sequences in one launch
TILE_ELEMENTS = 8192  # a few fp32 tiles of this size fit the buffer, with their temporaries


@dataclass(frozen=True)
class Form:
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    has_bias: bool  # Qwen2
    has_head_norms: bool  # Qwen3
    eps: float


@dataclass(frozen=True)
class Tiling:
    rows: int  # the batch, rounded up to the cube unit's 16
    qkv: int  # these four are the columns of a result tile, for each product with a weight
    out: int
    down: int
    up: int
    up_tiles: int  # of gate and of up, in one task
    piece: int  # keys in one load: a page, or an equal part of a large one
    pieces: int  # in a block of keys
    stack: int  # heads of k and v, side by side in a block


def set_tiles(*shape: int, elements: int = TILE_ELEMENTS) -> None:
    """Vector tiles for a tensor of this shape. They take the last axes whole for as long as those fit."""
    tile = [min(round_up(shape[-1], 16), elements)]
    room = elements // tile[0]
    for size in reversed(shape[:-1]):
        tile.insert(0, ceil_div(size, ceil_div(size, min(room, 128))))
        room //= tile[0]
    pypto.set_vec_tile_shapes(*tile)


def set_head_tiles(form: Form, spread_width: int) -> None:
    """Tiles of one token's heads. Each query is spread to that width in the same task, so that sets their height."""
    room = 2 * TILE_ELEMENTS if form.heads * form.dim <= TILE_ELEMENTS // 4 else TILE_ELEMENTS // 2
    most = min(room // round_up(spread_width, 16), 128)
    pypto.set_vec_tile_shapes(ceil_div(form.heads, ceil_div(form.heads, most)), round_up(form.dim, 16))


def columns_for(width: int) -> int:
    """Each weight is read once whatever the tile, so take the width that leaves the busiest cube core least to load."""
    cores = chip.current().cube_cores

    def load(columns: int) -> int:
        return ceil_div(ceil_div(width, columns), cores) * (columns + 64)

    return min(range(64, 257, 16), key=load) if width > 64 else round_up(width, 16)


@tunable(dynamic=0)
def choose_tiling(
    rows: int, hidden: int, inner: int, heads: int, kv_heads: int, dim: int, page_size: int, dtype: torch.dtype
) -> Space[Tiling]:
    """No length plays a part, as only the chip knows them."""

    def stack_fits(stack: int) -> bool:
        is_small = stack * dim * dtype.itemsize <= chip.KB and stack * heads // kv_heads <= 32
        return kv_heads % stack == 0 and (is_small or stack == 1)

    def fits(t: Tiling) -> bool:
        products_fit = all(cube_tile_fits(rows, n, dtype.itemsize, L1_KB) for n in (t.qkv, t.out, t.up, t.down))
        keys_fit = page_size % t.piece == t.piece * t.pieces % 16 == 0 and t.piece <= 128 and t.pieces <= 32
        return t.rows == rows and products_fit and keys_fit and stack_fits(t.stack)

    piece = max([n for n in range(1, 129) if page_size % n == 0], key=lambda n: (n % 16 == 0, n))
    stacks = list(filter(stack_fits, range(1, kv_heads + 1)))
    share = min(max(ceil_div(inner, chip.current().cube_cores), 64), inner, 1024)  # of the MLP's columns, for each core
    up_tiles = ceil_div(share, 256)
    rule = Tiling(
        rows=rows,
        qkv=columns_for((heads + 2 * kv_heads) * dim),
        out=columns_for(hidden),
        up=round_up(ceil_div(share, up_tiles), 16),
        up_tiles=up_tiles,
        down=columns_for(hidden),
        piece=piece,
        pieces=16 if piece % 16 else min(1024 // piece, 32),
        stack=stacks[-1],
    )
    vary = dict.fromkeys(("qkv", "out", "up", "down"), range(32, 257, 16))
    return Space(
        rule,
        vary={**vary, "up_tiles": (1, 2, 3, 4), "pieces": (2, 4, 8, 16, 32), "stack": stacks},
        fits=fits,
        small=replace(rule, qkv=32, out=32, down=32, up=16, up_tiles=2, pieces=16 if piece % 16 else 2, stack=1),
    )
