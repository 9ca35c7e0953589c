"""Views: where values leave memory, and the bounds that reads and writes must keep to."""

from collections.abc import Sequence
from typing import Any

import torch

from tilebook.emu import fullness, unrolling
from tilebook.emu.faults import fault
from tilebook.emu.ops.base import constants, fitted, misuse, operation, read
from tilebook.emu.scalar import FROM_DATA, sources_of, value_of
from tilebook.emu.state import current, warn
from tilebook.emu.tile import Tile, torch_dtype
from tilebook.emu.writes import Box, box_at, describe

TAIL_FIX = "give the last tile its true size, as in `valid_shape=[(rows - start).min(TILE), ...]`."


def valid_extent(valid_shape: Sequence[Any] | None, shape: Sequence[int]) -> list[int]:
    valid = [value_of(n) for n in valid_shape] if valid_shape else list(shape)
    if len(valid) == len(shape) and all(0 <= n <= size for n, size in zip(valid, shape, strict=True)):
        return valid
    problem = f"valid_shape {valid} does not lie between 0 and the shape {list(shape)}."
    fix = "clamp it, as in `(rows - start).min(TILE).max(0)`."
    if len(valid) == len(shape) and min(valid) < 0 and current.run.iteration.overshoot:
        unrolling.report(f"has the valid shape {valid}")
        return [max(0, min(pair)) for pair in zip(valid, shape, strict=True)]
    if len(valid) != len(shape) or min(valid) < 0:
        raise fault("bounds", problem, fix)
    warn("bounds", f"{problem} That is safe only in an operation that PyPTO cuts into tiles.", fix)
    return list(map(min, valid, shape))


@operation("view", reads_all=False)
def view(source: Tile, shape: Any = None, offsets: Any = None, *, valid_shape: Any = None, dtype: Any = None) -> Tile:
    if dtype is not None:
        return reinterpret(source, torch_dtype(dtype))
    given, shape, offsets = offsets, constants(shape), [value_of(n) for n in offsets]
    if not len(shape) == len(offsets) == source.dim:
        raise misuse(f"a view of {source.label} needs {source.dim} sizes and offsets, not {shape} and {offsets}.")
    there = [max(0, min(n, size - start)) for n, size, start in zip(shape, source.data.shape, offsets, strict=True)]
    valid = valid_extent(valid_shape, shape) if valid_shape else there
    box = box_at(offsets, valid)
    if min(offsets) < 0 or (all(valid) and overruns(box, source)):
        if current.run.iteration.overshoot:
            unrolling.report(f"reads {describe(box)} of {source.label}, whose shape is {list(source.static)}")
            return Tile(source.data.new_zeros(valid), shape)
        check_offsets_from_data(given, source)
        problem = f"this view reads {describe(box)} of {source.label}, whose shape is {list(source.static)}."
        raise fault("bounds", problem, TAIL_FIX)
    is_real = not current.run.iteration.overshoot
    if is_real and not valid_shape and any(start >= size for start, size in zip(offsets, source.static, strict=True)):
        check_offsets_from_data(given, source)
        problem = f"this view starts at {offsets}, outside {source.label} of shape {list(source.static)}."
        warn("bounds", problem, "end the loop at `(rows + TILE - 1) // TILE`.")
    read(source, box, loads=False)
    if is_real:
        fullness.note(source, valid, shape, written=False)
    data, junk = source.data[box], source.junk and source.junk.at(source.junk.mask[box].clone())
    if source.is_written:
        data = data.clone()  # cheaper than copying the whole tensor at its next write
    else:
        source.shared = True
    result = fitted(Tile(data, shape, junk), valid, "this view takes", "pass on the valid shape of its source.")
    result.view_of, result.format = source.view_of or source, source.format
    if source.home is not None:
        result.window = source, box
    elif source.window:
        argument, outer = source.window
        starts = [side.start + offset for side, offset in zip(outer, offsets, strict=True)]
        result.window = argument, box_at(starts, data.shape)
    return result


def overruns(box: Box, tile: Tile) -> bool:
    return any(side.start < 0 or side.stop > size for side, size in zip(box, tile.static, strict=True))


def check_offsets_from_data(offsets: Sequence[Any], tile: Tile) -> None:
    for axis, (offset, size) in enumerate(zip(offsets, tile.static, strict=True)):
        if sources_of(offset) & FROM_DATA and not 0 <= offset.value < size:
            problem = (
                f"the offset {offset}, which comes from a tensor's values, is outside axis {axis} of {tile.label}, "
                f"whose shape is {list(tile.static)}."
            )
            if offset.elements:
                found = " and ".join(map(str, offset.elements))
                problem = f"{found}, which puts this outside axis {axis} of {tile.label}."
            fix = "keep that tensor's values in range, or skip the unused ones; the chip does not check."
            raise fault("bounds", problem, fix)


def reinterpret(source: Tile, dtype: torch.dtype) -> Tile:
    read(source)
    old, new = source.data.element_size(), dtype.itemsize
    junk = source.junk and source.junk.at(source.junk.mask.repeat_interleave(old, -1).unflatten(-1, (-1, new)).any(-1))
    return Tile(source.data.contiguous().view(dtype), (*source.static[:-1], source.static[-1] * old // new), junk)
