"""A run with its tensors. `state` cannot hold these, since every tile looks at it."""

from dataclasses import dataclass, field
from typing import cast

from tilebook.emu.dataflow import Dataflow
from tilebook.emu.faults import Site
from tilebook.emu.state import Run, current
from tilebook.emu.tile import Tile


@dataclass
class Call(Run):
    arguments: list[Tile] = field(default_factory=list)
    assigned_views: dict[int, tuple[Tile, Site]] = field(default_factory=dict)  # the latest for each step
    symbolic: list[tuple[Tile, Site]] = field(default_factory=list)  # the temporaries with a symbolic shape
    slot_bytes: int = 0  # of the largest other one that is used outside the graph that made it
    flow: Dataflow = field(default_factory=Dataflow)


def this_call() -> Call:
    return cast(Call, current.run)  # `redirect.emulating` takes nothing else
