"""The sizes of the block's tiles and tasks, forward and backward."""

from dataclasses import dataclass, replace

import pypto
import torch

from tilebook.tiles import L1_KB, Space, ceil_div, chip, cube_tile_fits, cube_tilings, merge_tiles, round_up, tunable


@dataclass(frozen=True)
class Tiling:
    rows: int  # tokens in one loop iteration, and in one cube tile
    inner_columns: int  # of the cube tile, in a product that is as wide as the inner layer
    hidden_columns: int
    merge: int  # cube tiles in one task, in those first products
    l1_kb: int  # what one load of each operand takes, together
    vector_elements: int  # in a vector tile
    vector_merge: int


def set_tasks(tiling: Tiling) -> None:
    """Several tiles of the first products make one task. Later ones wait for whole rows, so short tasks fill gaps."""
    # The keys count the kinds of cube task in order: 0 is the first, and -1 is any other.
    pypto.set_pass_options(cube_nbuffer_setting={0: tiling.merge, -1: 1}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(tiling.vector_merge)


def tile_after_cube(columns: int, tiling: Tiling) -> tuple[int, int]:
    """A vector tile that is an equal share of one cube tile, or a few whole ones, so that it waits for no other."""
    shares = ceil_div(tiling.rows, tiling.vector_elements // columns)
    return ceil_div(tiling.rows, shares), columns * max(tiling.vector_elements // (tiling.rows * columns), 1)


def tile_of_rows(width: int, tiling: Tiling) -> tuple[int, int]:
    """A vector tile for a reduction along rows."""
    columns = min(round_up(width, 16), tiling.vector_elements)
    return min(tiling.vector_elements // columns, tiling.rows, 128), columns


def live_tiles(activation: str, keeping: bool = False) -> int:
    # EDIT: how many fp32 tiles a vector core holds at once, between the products.
    return (7 if activation == "gelu" else 5) + (2 if keeping else 0)


@tunable
def choose_tiling(
    tokens: int, hidden: int, inner: int, projections: int, live: int, dtype: torch.dtype
) -> Space[Tiling]:
    return tilings(tokens, [(hidden, inner, projections), (inner, hidden, 1)], live, dtype)


def tilings(tokens: int, products: list[tuple[int, int, int]], live: int, dtype: torch.dtype) -> Space[Tiling]:
    """Each of `products` is a depth, a width and a count. Those as wide as the inner layer come first."""
    elements = chip.UB_SAFE_BYTES // (4 * live) // 2048 * 2048
    wide, narrow = cube_tilings(tokens, products, dtype.itemsize)
    vector_merge = ceil_div(wide.rows * wide.tile_columns, elements)  # a vector task for each cube tile
    rule = Tiling(wide.rows, wide.tile_columns, narrow.tile_columns, wide.merge, L1_KB, elements, vector_merge)

    def fits(t: Tiling) -> bool:
        cubes = [cube_tile_fits(t.rows, n, dtype.itemsize, t.l1_kb) for n in (t.inner_columns, t.hidden_columns)]
        return all(cubes) and t.vector_elements in range(256, elements + 1, 16)

    sizes = (16, 32, 64, 96, 128, 160, 176, 208, 240, 256)
    vary = {
        "merge": (1, 2, 3, 4, 6, 8),
        "vector_merge": (1, 2, 4, 8, 16, 32),
        "inner_columns": sizes,
        "hidden_columns": sizes,
        "rows": sizes,
        "vector_elements": (elements // 2, elements),
    }
    small = replace(rule, rows=min(round_up(ceil_div(tokens, 3), 16), rule.rows))
    return Space(rule, others=[replace(rule, l1_kb=L1_KB // 2)], vary=vary, fits=fits, small=small)
