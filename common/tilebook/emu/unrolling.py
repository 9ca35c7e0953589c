"""The iterations that PyPTO 0.2.0 makes of a loop with an `unroll_list`, which are not always those of its range.

emu runs each extra iteration after the others. It is harmless if it changes nothing, as when its valid shapes are
empty, and it is kept from changing anything if it is not.
"""

import collections
from collections.abc import Collection

import torch

from tilebook.emu.faults import Site, here
from tilebook.emu.state import Overshoot, current, fault_on_chip
from tilebook.emu.tile import Tile
from tilebook.emu.writes import Box, describe


def indices(values: range, unroll_list: Collection[int]) -> list[int]:
    """Each size, from the largest, takes whole groups of iterations. The last size takes what is left, rounded up."""
    sizes, found, start = sorted(set(unroll_list), reverse=True), list[int](), values.start
    for size in sizes:
        group, origin = size * values.step, 0 if size == sizes[0] else start  # the first rounds from 0, not its start
        stop = values.stop if size == sizes[-1] else origin + int((values.stop - origin) / group) * group
        found += [first + n * values.step for first in range(start, stop, group) for n in range(size)]
        start = stop
    return found


def extra_iterations(values: range, unroll_list: Collection[int], site: Site) -> list[Overshoot]:
    made, wanted = collections.Counter(indices(values, unroll_list)), collections.Counter(values)
    cause = f"with unroll_list={sorted(unroll_list, reverse=True)}, the chip"
    if 1 not in unroll_list:
        fix = "add 1 to the list, so that PyPTO makes a loop for what is left over."
    else:
        fix = "start the loop at 0, and add the start to its index."
    for index in list(wanted - made)[:1]:
        fault_on_chip("unroll", f"{cause} skips the index {index} of this loop's {values}.", fix, site)
    return [
        Overshoot(index, f"{cause} runs an extra iteration of this loop's {values}, at the index {index}", fix, site)
        for index in (made - wanted).elements()
    ]


def report(deed: str) -> None:
    overshoot = current.run.iteration.overshoot
    assert overshoot
    problem = f"{overshoot.cause}. There {here()} {deed}."
    current.run.iteration.overshoot = None  # for the moment, as it silences warnings
    try:
        fault_on_chip("unroll", problem, overshoot.fix, overshoot.site)
    finally:
        current.run.iteration.overshoot = overshoot


def outlives(tile: Tile) -> bool:
    """Whether an extra iteration is running, and `tile` was there before it."""
    overshoot = current.run.iteration.overshoot
    return overshoot is not None and tile.born.overshoot is not overshoot


def check_write(target: Tile, box: Box, value: Tile) -> None:
    is_inside = all(side.start >= 0 and side.stop <= n for side, n in zip(box, target.data.shape, strict=True))
    if not (is_inside and torch.isclose(target.data[box].double(), value.data.double(), 0, 0, equal_nan=True).all()):
        report(f"writes {describe(box)} of {target.label}, whose shape is {list(target.static)}")
