"""PyPTO 0.2.0 keeps no room for a pypto.tensor of symbolic shape, so two of them lie on top of each other."""

from typing import NamedTuple

from tilebook.emu.call import Call
from tilebook.emu.faults import Site
from tilebook.emu.state import fault_on_chip, warn

_FIX = "allocate them with torch in the launch function, and pass them to the kernel as arguments."


class _Life(NamedTuple):
    """When one is in use, counted in barriers."""

    begins: int
    ends: int
    size: int
    site: Site


def check(run: Call) -> None:
    """They lie as far apart as the largest tensor of fixed shape that passes from one loop body to another is long."""
    lives = []
    for tile, site in run.symbolic:
        if tile.history:
            first = min(write.operation for write in tile.history.writes.values())
            barriers = [run.flow.operations[number].barriers for number in (first, max(first, tile.last_reader))]
            lives.append(_Life(barriers[0], barriers[1], tile.nbytes, site))
    longest = None
    for life in sorted(lives, key=lambda life: life.begins):
        if longest and longest.ends >= life.begins:
            site = life.site
            which = "another" if longest.site == site else f"the one at {longest.site}"
            problem = (
                f"this temporary of symbolic shape is in use at the same time as {which}, and PyPTO 0.2.0 keeps no "
                "room for either"
            )
            if min(longest.size, life.size) > run.slot_bytes:
                fault_on_chip("temporaries", f"{problem}, so they overlap on the chip.", _FIX, site)
            else:
                warn("temporaries", f"{problem}. They may keep apart at this size, but not at a larger.", _FIX, site)
        if not longest or life.ends >= longest.ends:
            longest = life
