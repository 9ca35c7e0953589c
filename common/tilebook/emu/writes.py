"""When each element of a tensor was last written."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilebook.emu.faults import Site

Box = tuple[slice, ...]


def box_at(offsets: Sequence[int], extent: Sequence[int]) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(offsets, extent, strict=True))


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{side.start}:{side.stop}" for side in box) + "]"


class Write(NamedTuple):
    box: Box
    site: Site
    depth: int  # how many loops were open
    graph: int
    whole: bool  # by `tensor[:] = ...`, whose order PyPTO tracks by itself
    operation: int = 0  # its number in the call's dataflow


class WriteLog:
    """Keeps one time for each cell of the coarsest grid that the writes fit, so a write costs next to nothing."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.cell = [0] * len(shape)  # 0: no write has split this axis yet
        self.times = np.zeros([1] * len(shape), np.int32)  # 0: never written
        self.writes: dict[int, Write] = {}

    def times_in(self, box: Box) -> list[int]:
        """The times of the writes whose values stand in `box`."""
        cells = self._cells(box)
        return [time for time in np.unique(cells).tolist() if time] if cells.any() else []

    def add(self, time: int, write: Write) -> None:
        box = write.box
        for axis, (side, size, cell) in enumerate(zip(box, self.shape, self.cell, strict=True)):
            finer = math.gcd(cell, side.start, side.stop % size)
            if finer != cell:
                self.times = self.times.take(np.arange(0, size, finer) // (cell or size), axis)
                self.cell[axis] = finer
        self._cells(box)[...] = time
        self.writes[time] = write

    def is_complete(self) -> bool:
        return bool(self.times.all())

    def _cells(self, box: Box) -> np.ndarray:
        sizes = [cell or size for cell, size in zip(self.cell, self.shape, strict=True)]
        return self.times[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, sizes, strict=True))]
