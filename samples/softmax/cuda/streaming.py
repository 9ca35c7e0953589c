"""How long rows are shared among programs, for the forward and the backward pass alike."""

import functools
from typing import Any, NamedTuple

import torch

from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2
from tilebook.cuda.overlap import can_overlap
from tilebook.cuda.toolchain import tl, triton

from .rows import Rows

Plan = tuple[list[Launch], int]  # the launches, and how many partial results pass between them

LONGEST_TILE = 4096  # of rows that lie side by side. A longer one would leave the cache before its second pass.


@triton.jit
def tile_and_part(parts: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's. Programs that start together are neighbours in memory: parts of a row, or tiles side by side."""
    if ROWS == 1:
        return tl.program_id(0) // parts, tl.program_id(0) % parts
    else:
        tiles = tl.num_programs(0) // parts
        return tl.program_id(0) % tiles, tl.program_id(0) // tiles


class Share(NamedTuple):
    height: int  # the rows in a tile
    whole: bool  # one large program takes each tile. Else small ones do, up to `most_parts` for each.
    most_parts: int = 1


def share_of(rows: Rows, device: torch.device) -> Share:
    """Whole tiles if they occupy half of the GPU, or else parts, a few for each multiprocessor."""
    multiprocessors = gpu(device).multiprocessors
    if rows.along_memory or rows.shape[2] <= LONGEST_TILE:
        for height in rows.side_by_side(128), rows.side_by_side(64):
            if 2 * rows.tiles(height) >= multiprocessors:
                return Share(height, whole=True)
    # Narrow tiles make many programs, and wide ones use memory better.
    total = rows.size * rows.itemsize
    height = rows.side_by_side(rows.itemsize * (32 if total <= 2**24 else 64 if total <= 2**26 else 128))
    programs = 16 if total > 2**28 else 8 if rows.along_memory else 4
    parts = max(programs * multiprocessors // rows.tiles(height), 1)
    return Share(height, False, min(parts, max(2048 // height, 64)))  # each program loads all of its rows' partials


def streamed(
    kernel: Any, rows: Rows, share: Share, elements: int, sums: int, device: torch.device, **fixed: Any
) -> Plan:
    """A program loads so many `elements` at a time. A part of a row leaves so many `sums` for the second launch."""
    width, tiles, block = rows.shape[2], rows.tiles(share.height), elements // share.height
    blocks = cdiv(cdiv(width, block), share.most_parts)
    parts = cdiv(width, blocks * block)
    overlap, slots = parts > 1 and can_overlap(device), next_power_of_2(parts)
    # The cache is told to keep a row until its second pass. Tiles side by side share its lines, and get no hints.
    keep, drop = ("evict_last", "evict_first") if rows.along_memory else ("", "")
    stream = functools.partial(
        rows.launch, kernel, tiles * parts, parts=parts, blocks=blocks, ROWS=share.height, BLOCK=block, PARTS=slots,
        GROUP=16 // rows.itemsize if rows.along_memory else 1, OVERLAP=overlap, KEEP=keep, DROP=drop, **fixed,
    )  # fmt: skip
    if parts == 1:
        return [stream(PASS="both", partials=None)], 0
    return [stream(PASS="sum"), stream(PASS="write", launch_pdl=overlap)], tiles * share.height * sums * slots
