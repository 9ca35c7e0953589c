"""How long rows are shared among programs, for the forward and the backward pass alike."""

import functools
from typing import Any, NamedTuple

import torch

from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2
from tilebook.cuda.overlap import can_overlap

from .rows import Rows

Plan = tuple[list[Launch], int]  # the launches, and how many partial results pass between them


class Share(NamedTuple):
    height: int  # the rows in a tile
    whole: bool  # one large program takes each tile. Else small ones do, up to `most_parts` for each.
    most_parts: int = 1


def share_of(rows: Rows, longest: int, programs: int, device: torch.device) -> Share:
    """Whole tiles if they occupy half of the GPU, or else parts, for so many `programs` on each multiprocessor.

    Rows that lie side by side are also split when they are longer than `longest`: their tiles would leave the cache.
    """
    multiprocessors = gpu(device).multiprocessors
    if rows.along_memory or rows.shape[2] <= longest:
        for height in rows.side_by_side(128), rows.side_by_side(64):
            if 2 * rows.tiles(height) >= multiprocessors:
                return Share(height, whole=True)
    # Narrow tiles make many programs, and wide ones use memory better.
    total = rows.size * rows.itemsize
    height = rows.side_by_side(rows.itemsize * (32 if total <= 2**24 else 64 if total <= 2**26 else 128))
    programs = 16 if total > 2**28 else programs  # so that the last round of programs is a small part of the time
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
    stream = functools.partial(
        rows.launch, kernel, tiles * parts, parts=parts, blocks=blocks, ROWS=share.height, BLOCK=block, PARTS=slots,
        GROUP=16 // rows.itemsize if rows.along_memory else 1, OVERLAP=overlap, **fixed,
    )  # fmt: skip
    if parts == 1:
        return [stream(PASS="both", partials=None)], 0
    return [stream(PASS="sum"), stream(PASS="write", launch_pdl=overlap)], tiles * share.height * sums * slots
