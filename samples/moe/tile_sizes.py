"""The sizes of tiles and blocks. The host does not know the groups' sizes, so these go by their mean."""

from dataclasses import dataclass, replace

import torch

from tilebook.tiles import L1_KB, CubeTiling, Space, ceil_div, cube_tile_fits, round_up, tunable

SIZES = (16, 32, 64, 96, 128, 160, 176, 208, 256)
GATHERED = 16_384  # elements in a tile that is gathered. In fp32, two are live.


def tile_height(rows: int, groups: int) -> int:
    """Each tile of rows loads its group's whole weight, so most groups should fit in one, up to the best tile's 128.

    Each height is a compile, so there are three.
    """
    likely = min(2 * ceil_div(rows, groups), rows)
    return 16 if likely <= 16 else 64 if likely <= 64 else 128


def even_columns(width: int, most: int = 256) -> int:
    """The width of the fewest equal tiles."""
    return round_up(ceil_div(width, ceil_div(width, most)), 16)


def cube_tiling(rows: int, width: int) -> CubeTiling:
    """A block has up to four tasks. The compiler unrolls it, so a wide layer compiles as quickly as a narrow one.

    Tall tiles come with work for all the cores, so two make a task, and one loads while the other is stored.
    """
    columns = even_columns(width)
    tiles = ceil_div(width, columns)
    merge = 2 if rows == 128 and tiles % 2 == 0 else 1
    return CubeTiling(rows, columns, merge, max(n for n in (1, 2, 3, 4) if tiles // merge % n == 0))


@tunable
def choose_grouped_tiling(tokens: int, groups: int, depth: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    rule = cube_tiling(tile_height(tokens, groups), width)
    return Space(
        rule,
        others=[replace(rule, l1_kb=L1_KB // 2)],
        vary={"tile_rows": SIZES, "tile_columns": SIZES, "merge": (1, 2, 3, 4), "tasks": (1, 2, 4)},
        fits=lambda t: cube_tile_fits(t.tile_rows, t.tile_columns, dtype.itemsize, t.l1_kb),
        small=CubeTiling(tile_height(tokens, 4 * groups), even_columns(ceil_div(width, 4)), 1, 2),
    )


@dataclass(frozen=True)
class SumTiling:
    rows: int  # of a weight's gradient, in a tile and in a block
    tile_columns: int
    tiles: int  # side by side in a block, which is one task
    depth: int  # tokens in one step of the sum
    l1_kb: int = L1_KB


@tunable
def choose_sum_tiling(tokens: int, groups: int, height: int, width: int, dtype: torch.dtype) -> Space[SumTiling]:
    """A second step sends the sum through memory in fp32, so one step should take most groups."""
    likely = min(2 * ceil_div(tokens, groups), tokens)
    depth = next((size for size in (128, 512, 1024) if size >= likely), 2048)
    across = cube_tiling(16, width)
    rule = SumTiling(even_columns(height, 128), across.tile_columns, across.tasks, depth)
    return Space(
        rule,
        vary={"depth": (128, 256, 512, 1024, 2048), "tiles": (1, 2, 4, 8), "rows": SIZES, "tile_columns": SIZES},
        fits=lambda t: cube_tile_fits(t.rows, t.tile_columns, dtype.itemsize, t.l1_kb) and t.depth % 16 == 0,
        small=SumTiling(even_columns(ceil_div(height, 2), 128), even_columns(ceil_div(width, 4)), 2, 128),
    )


@dataclass(frozen=True)
class Tiling:
    rows: int  # of one expert, in a cube tile
    inner_columns: int  # of a cube tile of gate and up
    inner_tiles: int  # in a block
    hidden_columns: int  # the same for down
    hidden_tiles: int
    merge: int  # cube tiles in one task
    vector_merge: int  # vector tiles in one task
    l1_kb: int = L1_KB

    @property
    def gate_and_up(self) -> CubeTiling:
        return CubeTiling(self.rows, self.inner_columns, 1, self.inner_tiles, self.l1_kb)

    @property
    def down(self) -> CubeTiling:
        return CubeTiling(self.rows, self.hidden_columns, 1, self.hidden_tiles, self.l1_kb)


def gather_tile(k: int, hidden: int) -> tuple[int, int, int]:
    """Tokens, rows for each of them, and columns. Each row is a load of its own, so the rows are long."""
    columns = even_columns(hidden, GATHERED // min(k, 16))
    return min(GATHERED // (min(k, 16) * columns), 64), min(k, 16), columns


@tunable
def choose_tiling(pairs: int, experts: int, hidden: int, inner: int, dtype: torch.dtype) -> Space[Tiling]:
    rows = tile_height(pairs, experts)
    wide, narrow = cube_tiling(rows, inner), cube_tiling(rows, hidden)
    rule = Tiling(
        rows=rows,
        inner_columns=wide.tile_columns,
        inner_tiles=wide.merge * wide.tasks,
        hidden_columns=narrow.tile_columns,
        hidden_tiles=narrow.merge * narrow.tasks,
        merge=narrow.merge,
        vector_merge=rows // 16,
    )
    counts = (1, 2, 3, 4, 8)
    return Space(
        rule,
        others=[replace(rule, l1_kb=L1_KB // 2)],
        vary=dict.fromkeys(("rows", "inner_columns", "hidden_columns"), SIZES)
        | dict.fromkeys(("merge", "vector_merge", "inner_tiles", "hidden_tiles"), counts),
        fits=lambda t: all(
            cube_tile_fits(t.rows, columns, dtype.itemsize, t.l1_kb) for columns in (t.inner_columns, t.hidden_columns)
        ),
        small=Tiling(16, even_columns(ceil_div(inner, 2)), 1, even_columns(ceil_div(hidden, 2)), 1, 1, 2),
    )
