"""How both passes cut up the logits: a row goes in equal pieces, and a tile is one piece of a few rows."""

import torch

from tilebook.tiles import Space, Tiling, UnsupportedError, ceil_div, chip, round_up, spread_rows, tunable, waves

MOST_CLASSES = 2**21  # the forward kernel unrolls a row's pieces into one task
TASK_TILES = 32  # at most, unless one row has more; a longer task would risk the core's scalar stack


def piece_of(classes: int, tile_elements: int) -> int:
    """The widest piece with which a tile is at least three quarters full, since each load has a fixed cost."""
    fewest = ceil_div(classes, tile_elements - 16)
    widths = [round_up(ceil_div(classes, pieces), 16) for pieces in range(fewest, fewest + 4)]
    return next((width for width in widths if tile_elements % width <= tile_elements // 4), widths[0])


@tunable
def choose_tiling(rows: int, classes: int, dtype: torch.dtype) -> Space[Tiling]:
    """A task takes whole rows, since it carries their sums from piece to piece."""
    if classes > MOST_CLASSES:
        raise UnsupportedError(f"cross_entropy takes at most {MOST_CLASSES:,} classes, not {classes:,}. Use PyTorch's.")
    # EDIT: the bytes that are live for each element: the piece, its maximum spread out, amax's scratch, the next load.
    elements = chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize)
    piece = piece_of(classes, elements)
    pieces, most = ceil_div(classes, piece), min(elements // piece, chip.REDUCE_TILE_ROWS)
    merged = [tiles for tiles in (2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 18, 22) if tiles * pieces <= TASK_TILES]
    steps = [*(ceil_div(most * quarters, 4) for quarters in (1, 2, 3, 4)), *(most * tiles for tiles in merged)]

    def cost(step: int) -> float:
        """In tiles. A task costs one and a half beyond its work."""
        return waves(ceil_div(rows, step)) * (step / most * pieces + 1.5)

    tilings = [Tiling(step, classes, min(step, most), piece, 1) for step in sorted(steps, key=cost)]
    return Space(
        rule=tilings[0],
        others=tilings,
        fits=lambda t: t.tile_rows <= min(elements // t.tile_columns, chip.REDUCE_TILE_ROWS),
        small=Tiling(5, classes, min(most, 2), min(round_up(ceil_div(classes, 3), 16), piece), 1),
    )


@tunable
def choose_backward_tiling(rows: int, classes: int, dtype: torch.dtype) -> Space[Tiling]:
    """Every piece stands alone here, so each counts as a row of its own."""
    # EDIT: the bytes that are live for each element: the piece, two columns spread out, two loads and a store.
    elements = chip.UB_SAFE_BYTES // (3 * 4 + 3 * dtype.itemsize)
    piece = piece_of(classes, elements)
    return spread_rows(rows * ceil_div(classes, piece), piece, elements)
