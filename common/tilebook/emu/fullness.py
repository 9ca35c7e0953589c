"""How full a call's blocks are. The chip moves only a block's valid shape, which the compiler does not know."""

import collections
import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence

from tilebook.emu.tile import Tile


@dataclasses.dataclass
class Blocks:
    """The elements in all the blocks that a call read from one argument, or wrote to it."""

    valid: int = 0
    declared: int = 0


Tally = dict[tuple[str, bool], Blocks]  # by the argument's name, and whether they were written

_tally: contextvars.ContextVar[Tally | None] = contextvars.ContextVar("blocks", default=None)


@contextlib.contextmanager
def counting() -> Iterator[Tally]:
    tally: Tally = collections.defaultdict(Blocks)
    token = _tally.set(tally)
    try:
        yield tally
    finally:
        _tally.reset(token)


def note(tensor: Tile, valid: Sequence[int], declared: Sequence[int], written: bool) -> None:
    if tensor.home is not None and (tally := _tally.get()) is not None:
        tally[tensor.name, written].valid += math.prod(valid)
        tally[tensor.name, written].declared += math.prod(declared)
