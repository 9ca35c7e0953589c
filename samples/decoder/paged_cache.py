"""A paged cache, with a row for each slot of each layer. The paged_attention sample explains the pages."""

from dataclasses import dataclass

import pypto

from tilebook.tiles import from_fp32, round_up

from .layers import Index
from .tile_sizes import set_tiles


@dataclass(frozen=True)
class Pages:
    """Where the tokens of one layer lie."""

    table: pypto.Tensor
    lengths: pypto.Tensor  # without the new tokens
    size: int
    first_slot: Index = 0

    def slot(self, sequence: Index, token: Index) -> Index:
        return self.first_slot + self.table[sequence, token // self.size] * self.size + token % self.size


def write(cache: pypto.Tensor, pages: Pages, sequence: Index, heads: pypto.Tensor) -> None:
    """Puts a sequence's new token after its last. Here the cache has a row for each head."""
    row = pages.slot(sequence, pages.lengths[sequence]) * heads.shape[0]
    pypto.assemble(from_fp32(heads, cache.dtype), [row, 0], cache)  # tilebook: ignore[unwritten]


def gather(cache: pypto.Tensor, slots: list[Index], column: Index, width: int, left: Index, piece: int) -> pypto.Tensor:
    """The pieces that start at `slots`, as one block of which `left` rows are in use.

    Nothing is copied: a cube tile that is one piece is loaded straight from the cache.
    """
    keys, padded = len(slots) * piece, round_up(width, 16)
    block = pypto.tensor([keys, padded], cache.dtype)
    set_tiles(piece, padded)
    for first, slot in zip(range(0, keys, piece), slots, strict=True):
        used = pypto.max(pypto.min(left - first, piece), 0)
        pypto.assemble(pypto.view(cache, [piece, padded], [slot, column], valid_shape=[used, width]), [first, 0], block)
    return pypto.view(block, block.shape, [0, 0], valid_shape=[pypto.min(left, keys), width])
