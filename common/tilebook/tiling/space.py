"""What a sample declares about its tilings, and the ready-made spaces for vector kernels."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import Any, Generic, TypeVar

from tilebook.tiling import chip

# A frozen dataclass of ints, bools and strings. Not a NamedTuple, which PyPTO's parser turns into a plain tuple.
T = TypeVar("T")

MOST_MERGED = 32  # tiles in one task; much larger tasks risk overflowing the core's 32 KB scalar stack
ALIGN = chip.ALIGN_BYTES // 2  # elements: 32 bytes of the narrowest float
_BURST = 256  # elements: flat blocks start on the 512-byte boundaries that memory moves fastest from
TASK_TILES = 1.5  # what a task costs beyond its work, in tiles
# Every tiling is a compile, so a block has one of 16 sizes, from a quarter of a tile to 18. Each costs 17% more than
# the one before (see _ladder), so one of them is always that close to an exact fit.
_LONGEST = 17.9115
_BATCH = 128  # PyPTO hands out this many loop iterations, and waits for them all before it hands out the next


@dataclasses.dataclass
class Space(Generic[T]):
    """The tilings for one problem."""

    # What a call uses when nothing is stored for it. Each new value is a compile, so it should have few.
    rule: T
    # What the tuner tries next, likeliest first.
    others: Sequence[T] = ()
    # After those, it moves the fields of the best so far among these values, alone and several at once.
    vary: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    # The buffer arithmetic: a tiling that fails it is never compiled.
    fits: Callable[[T], bool] = lambda _: True
    # Used in place of a `rule` that follows the dynamic size closely: the best of a fixed few.
    shared: T | None = None
    # The untuned tiling that `tilebook bench` compares with.
    example: T | None = None
    # Cuts this problem into several blocks and tiles, for the check. By default: the least values in `vary`.
    small: T | None = None


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Each loop iteration takes a block of rows × columns, cuts it into vector tiles, and merges them into tasks."""

    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    merge: int  # tiles in one task: inside a task, one tile loads while the one before it is computed


def spread_rows(
    rows: int,
    width: int,
    tile_elements: int,
    example: Tiling | None = None,
    longest: float = _LONGEST,
    coarse: bool = False,
) -> Space[Tiling]:
    """Share whole rows among the vector cores, in tiles of at most `tile_elements`. A longer row is cut up.

    `longest` is the most tiles in a block. A kernel with small tiles needs more, to cover as many rows in a batch.
    `coarse` leaves two sizes of block up to three tiles, not seven. That saves compiles, and costs a few µs at most.
    """
    ladder = [1, 3, *(tiles for tiles in _ladder(longest) if tiles > 3)] if coarse else _ladder(longest)
    return dataclasses.replace(_spread_rows(rows, width, tile_elements, ladder, reduced=True), example=example)


def spread_elements(size: int, width: int, tile_elements: int, example: Tiling | None = None) -> Space[Tiling]:
    """For an elementwise kernel over a matrix of `size` elements. `width` is 0 if that is a single row."""
    if 0 < width <= tile_elements * MOST_MERGED // 4:
        return _spread_rows(size // width, width, tile_elements, _ladder(_LONGEST), reduced=False)
    return spread_flat(size, tile_elements, width or None, example)


def _spread_rows(rows: int, width: int, tile_elements: int, ladder: list[float], reduced: bool) -> Space[Tiling]:
    pieces = ceil_div(width, tile_elements // ALIGN * ALIGN)
    tile_columns = round_up(ceil_div(width, pieces), ALIGN)
    # To reduce a row of over 64 values takes scratch for 64, which is much beside a short row.
    room = tile_columns + (32 if reduced and 64 < tile_columns < 192 else 0)
    most = 1 if pieces > 1 else max(min(tile_elements // room, chip.REDUCE_TILE_ROWS), 1)
    most_merged = MOST_MERGED if pieces == 1 else max(1, (2 if reduced else 1) * MOST_MERGED // pieces)

    def tiling(step: int, tile: int) -> Tiling:
        # A reduction ties a row's pieces together, so that they merge as one.
        return Tiling(step, width, tile, tile_columns, ceil_div(step, tile) * (1 if reduced else pieces))

    # A short last tile costs a whole load, so a block of several tiles has only full ones.
    ladder = [tiles if tiles < 3 else ceil(tiles - 0.4) for tiles in ladder]
    return _spread(rows, most, most_merged, tiling, tile_elements, ladder)


def spread_flat(
    size: int, tile_elements: int, width: int | None = None, example: Tiling | None = None
) -> Space[Tiling]:
    """Share `size` elements among the vector cores, in tiles of one row. No block is longer than a row's `width`."""

    def tiling(step: int, tile: int) -> Tiling:
        if width:  # equal blocks, so that none of a row's is nearly empty
            step = ceil_div(width, ceil_div(width, step * _BURST) * _BURST)
        tiles = ceil_div(step, tile)
        tile = ceil_div(step, tiles)  # equal tiles, which leave no odd gaps in the buffer
        return Tiling(1, tiles * tile * _BURST, 1, tile * _BURST, tiles)

    space = _spread(
        ceil_div(size, _BURST), tile_elements // _BURST, MOST_MERGED, tiling, tile_elements, _ladder(_LONGEST)
    )
    return dataclasses.replace(space, example=example)


def _ladder(longest: float) -> list[float]:
    shortest = 0.25 + TASK_TILES
    return [shortest * ((longest + TASK_TILES) / shortest) ** (rung / 15) - TASK_TILES for rung in range(16)]


def _spread(
    count: int,
    most: int,
    most_merged: int,
    tiling: Callable[[int, int], Tiling],
    tile_elements: int,
    ladder: list[float],
) -> Space[Tiling]:
    """`count` units of work, of which a tile holds at most `most`.

    A load costs about 1,400 cycles before its first byte, and a task about 4,000 before and after its work. So the
    rule is: the largest tile that fits, and one task for each core.
    """
    cores, least = chip.current().vector_cores, ceil_div(most, 4)  # below `least` the fixed costs are all there is

    def step_for(rounds: int, used: int = cores) -> int:
        return max(ceil_div(count, rounds * used), least)

    def whole_tiles(step: int) -> Tiling:
        return tiling(step, min(step, most))

    def rough_cost(step: int) -> float:
        return waves(ceil_div(count, step)) * (step / most + TASK_TILES)

    rounds = ceil_div(count, cores * most * most_merged) or 1
    steps = [step_for(rounds), step_for(rounds + 1), *(step_for(rounds, cores * sixths // 6) for sixths in (5, 4, 3))]
    others = [
        tiling(step, ceil_div(step, ceil_div(step, most) + extra)) for extra in (0, 1, 2, 4, 8, 16) for step in steps
    ]
    others[:1] = [tiling(steps[0], min(steps[0], ceil_div(most * eighths, 8))) for eighths in (8, 7, 6, 5, 4)]
    few = min(max(count // 8, 1), most)
    return Space(
        rule=whole_tiles(min((ceil(most * min(tiles, most_merged)) for tiles in ladder), key=rough_cost)),
        others=others,
        fits=lambda t: (
            t.tile_rows <= min(tile_elements // t.tile_columns, chip.REDUCE_TILE_ROWS) and t.tile_columns % ALIGN == 0
        ),
        small=tiling(2 * few + few // 2, few),
    )


def waves(tasks: int, unroll: int = 1) -> int:
    """How many tasks the busiest vector core runs, when each loop iteration is `unroll` of them."""
    cores, batch = chip.current().vector_cores, _BATCH * unroll
    return tasks // batch * ceil_div(batch, cores) + ceil_div(tasks % batch, cores)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
