"""Two tensors in one memory, as reshape(inplace=True) and scatter_update make them."""

from collections.abc import Sequence
from typing import Any

import torch

from tilebook.emu.faults import Site, here
from tilebook.emu.tile import Junk, Tile


def _of_the_owner(name: str) -> Any:
    return property(lambda self: getattr(self.owner, name), lambda self, value: setattr(self.owner, name, value))


class Alias(Tile):
    """Another tile's memory in a shape of its own. What is written to either shows in both."""

    owner: Tile
    joined_at: Site | None = None  # for an argument: the `out[:] = ...` that made it an alias

    blank, shared, is_written, last_read = map(_of_the_owner, ("blank", "shared", "is_written", "last_read"))

    def __init__(self, source: Tile, shape: Sequence[int]) -> None:
        self.owner = owner_of(source)
        self.owner.data = self.owner.data.contiguous()
        self.static = tuple(self.owner.data.view(shape).shape)
        super().__init__(self.data, self.static, self.junk)
        self.name = source.name
        self.home = None if self.owner.home is None else self.owner.home.view(self.static)

    @property
    def data(self) -> torch.Tensor:
        return self.owner.data.reshape(self.static)

    @data.setter
    def data(self, data: torch.Tensor) -> None:
        self.owner.data = data.reshape(self.owner.static)

    @property
    def junk(self) -> Junk | None:
        return _reshaped(self.owner.junk, self.static)

    @junk.setter
    def junk(self, junk: Junk | None) -> None:
        self.owner.junk = _reshaped(junk, self.owner.static)


def _reshaped(junk: Junk | None, shape: Sequence[int]) -> Junk | None:
    return junk and junk._replace(mask=junk.mask.reshape(shape))


def owner_of(tile: Tile) -> Tile:
    return owner_of(tile.owner) if isinstance(tile, Alias) else tile


def join(argument: Any, source: Tile) -> None:
    """Make `argument` a name for the memory of `source`. It gets the values when the kernel ends."""
    if owner_of(source) is not owner_of(argument):
        argument.__class__, argument.owner, argument.joined_at = Alias, owner_of(source), here()
