"""Cuts a Box into tiles, and tells a kernel where each of them lies."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tilebook.tiling import chip
from tilebook.tiling.boxes import Box
from tilebook.tiling.space import ALIGN, TASK_TILES, Space, ceil_div, round_up, waves

# Lengths in elements, along an axis that is contiguous in the input or the output. Memory is slow in shorter runs.
_SHORTEST_RUN, _GOOD_RUN = 32, 128
_TILES = (1, 2, 3, 4, 6, 8, 11, 15, 19, 23, 28)  # few, as each is a compile
# PyPTO hands out 128 iterations at once, which leaves cores idle in the last wave. So a long loop may have several
# tasks in each iteration. These are the tiles in a task, and the tasks.
_UNROLLED = ((19, 2), (28, 3))


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a tuner can choose. The shapes follow from it and the Box."""

    tile_elements: int
    tiles: int = 1  # in one task
    least_rows: int = 1  # if fewer whole rows fit a tile, rows are cut into pieces
    piece_rows: int = 1  # in a tile of such pieces: with more, a load of weights serves more
    tasks: int = 1  # in one iteration of the unrolled loop


@dataclasses.dataclass(frozen=True)
class Cut:
    """A block is `run` tiles along the reduced axis, and `chunks` blocks make up that axis."""

    axis: int
    order: tuple[int, ...]
    start: tuple[int, ...]
    tile: tuple[int, ...]
    run: int
    chunks: int
    merge: int  # blocks in one task
    unroll: int  # blocks in one iteration

    @property
    def in_pieces(self) -> bool:
        """Whether the reduced axis is longer than a tile, so that it must be read twice."""
        return self.run * self.chunks > 1

    @property
    def tile_by_tile(self) -> "Cut":
        """The same tiles and tasks, but each tile is a block."""
        return dataclasses.replace(
            self, run=1, chunks=self.run * self.chunks, merge=self.run * self.merge, unroll=self.run * self.unroll
        )


@functools.lru_cache(maxsize=1024)
def cut_box(box: Box, budget: Budget) -> Cut:
    sizes, axis = box.sizes, box.axis
    contiguous = [3] if box.order[3] == 3 else [3, 2]
    units = [ALIGN if each in contiguous else 1 for each in range(4)]
    padded = list(map(round_up, sizes, units))
    least = {each: _SHORTEST_RUN for each in contiguous if each != axis} or {2: budget.least_rows}
    smallest = padded[axis] * math.prod(min(padded[each], length) for each, length in least.items())
    is_whole = smallest <= budget.tile_elements and (axis != 2 or padded[2] <= chip.REDUCE_TILE_ROWS)

    tile = list(units)
    tile[axis] = padded[axis] if is_whole else 2 * units[axis]
    batch = next((each for each in range(3) if sizes[each] > 1), 2)
    wishes = [(each, _GOOD_RUN if each in contiguous else budget.piece_rows) for each in least]
    for each, wish in wishes + [(each, padded[each]) for each in (axis, 3, 2, 1, 0)]:
        room = min(budget.tile_elements * tile[each] // math.prod(tile), chip.REDUCE_TILE_ROWS if each == 2 else 2**31)
        if each == batch != axis and units[each] == 1:  # it changes from call to call, so its tiles have few sizes
            length = min(room, 1 << (min(wish, sizes[each]) - 1).bit_length())
        else:
            length = _equal_share(sizes[each], min(room, wish), units[each])
        tile[each] = max(tile[each], length)

    pieces = ceil_div(sizes[axis], tile[axis])
    chunks = ceil_div(pieces, budget.tiles)
    run = ceil_div(pieces, chunks)
    tile[axis] = round_up(ceil_div(sizes[axis], run * chunks), units[axis])
    merge = budget.tiles // run
    return Cut(axis, box.order, box.start, tuple(tile), run, chunks, merge, merge * budget.tasks)


def _equal_share(size: int, most: int, unit: int) -> int:
    return round_up(ceil_div(size, ceil_div(size, max(most // unit, 1) * unit)), unit)


def spread_box(sizes: Sequence[int], axis: int, order: tuple[int, ...], most: Budget) -> Space[Budget]:
    """The largest tile that `most` allows, and as many in a task as leaves the fewest cores idle."""
    box = Box(tuple(sizes), axis, order, (0,) * 4)
    tile_elements = min(most.tile_elements, chip.REDUCE_TILE_BYTES // 4)

    def with_tiles(elements: int, tiles: int, tasks: int = 1) -> Budget:
        return dataclasses.replace(most, tile_elements=elements, tiles=tiles, tasks=tasks)

    def rough_cost(budget: Budget) -> float:
        cut = cut_box(box, budget)
        tasks = ceil_div(Grid(cut, [sizes[each] for each in order]).blocks, cut.merge)
        left_over = tasks % budget.tasks  # what fills no iteration runs afterwards
        return (waves(tasks - left_over, budget.tasks) + bool(left_over)) * (cut.run * cut.merge + TASK_TILES)

    choices = [with_tiles(tile_elements, *sizes) for sizes in (*zip(_TILES), *_UNROLLED)]
    return Space(
        rule=min(choices, key=rough_cost),
        vary={"tiles": range(1, _TILES[-1] + 1), "tile_elements": [tile_elements * n // 8 for n in range(4, 9)]},
        fits=lambda budget: 2 * ALIGN * ALIGN <= budget.tile_elements <= tile_elements,
        small=with_tiles(4 * ALIGN * ALIGN, 3),
    )


@dataclasses.dataclass
class Place:
    """The arguments of a view or an assemble. Offsets and valid sizes may be symbolic."""

    shape: list[int]
    at: list[Any]
    valid: list[Any]
    source: list[Any]  # `at`, in the tensor that holds the input


class Grid:
    """A Cut laid over a kernel's output, whose sizes are symbolic. For a Box that `is_rows`, that may be a matrix."""

    def __init__(self, cut: Cut, out_shape: Sequence[Any]) -> None:
        self.cut, rank = cut, len(out_shape)
        self.axis = cut.axis - (4 - rank)
        self.tile, self.start = list(cut.tile[-rank:]), cut.start[-rank:]
        self.sizes = [out_shape[cut.order.index(each)] for each in range(rank)]
        tiles = [(size + length - 1) // length for size, length in zip(self.sizes, self.tile, strict=True)]
        self.counts = self.along(tiles, cut.chunks)  # of blocks, along each axis
        self.blocks = functools.reduce(operator.mul, self.counts)
        self.partial_shape = self.along(self.sizes, cut.chunks)  # of a tensor with a reduction from each block

    def tiles(self, block: Any) -> list[Place]:
        """A block's tiles. They share the reduced axis out evenly, so that none is empty: it would have no maximum."""
        cut, own = self.cut, self.partial(block)
        length, unit = self.sizes[self.axis], ALIGN if cut.axis == 3 else 1
        first, units = own.at[self.axis] * cut.run if cut.chunks > 1 else 0, (length + unit - 1) // unit
        edges = [(first + piece) * units // (cut.run * cut.chunks) * unit for piece in range(cut.run + 1)]
        edges[-1] = length.min(edges[-1]) if cut.chunks > 1 else length
        places = []
        for begin, end in itertools.pairwise(edges):
            at, valid = self.along(own.at, begin), self.along(own.valid, end - begin)
            places.append(Place(self.tile, at, valid, [a + b for a, b in zip(at, self.start, strict=True)]))
        return places

    def partial(self, block: Any) -> Place:
        """Where a block's own reduction goes, in a tensor of `partial_shape`."""
        at, valid = [0] * len(self.tile), [1] * len(self.tile)
        for each in reversed(range(len(self.tile))):
            at[each], block = block % self.counts[each], block // self.counts[each]
            if each != self.axis:
                at[each] = at[each] * self.tile[each]
                valid[each] = (self.sizes[each] - at[each]).min(self.tile[each])
        return Place(self.along(self.tile, 1), at, valid, at)

    def partials(self, block: Any, count: int) -> Place:
        """All `count` reductions along the stretch of the reduced axis that a block lies in."""
        own = self.partial(block)
        at = self.along(own.at, 0)
        return Place(self.along(own.shape, count), at, self.along(own.valid, count), at)

    def along(self, values: Sequence[Any], value: Any) -> list[Any]:
        """`values`, with `value` for the reduced axis."""
        return [value if each == self.axis else other for each, other in enumerate(values)]
