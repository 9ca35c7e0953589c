"""Assembles and moves: where values enter memory, and so where most faults show."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tilebook.emu import alias, fullness, unrolling
from tilebook.emu.call import this_call
from tilebook.emu.dataflow import Use
from tilebook.emu.faults import Site, fault, here
from tilebook.emu.ops.base import IN_TURN_FIX, fitted, mask_of, misuse, operation, read, rounded
from tilebook.emu.ops.views import TAIL_FIX, check_offsets_from_data, overruns, view
from tilebook.emu.scalar import FROM_DATA, FROM_INDEX, FROM_TEMPORARY, Element, Scalar, sources_of, value_of
from tilebook.emu.state import current, fault_on_chip, warn
from tilebook.emu.tile import Junk, Tile
from tilebook.emu.writes import Box, Write, WriteLog, box_at, describe


@operation("assemble", reads_all=False)
def assemble(*args: Any, parallel: bool = False) -> None:
    *first, target = args
    for value, offsets in first[0] if len(first) == 1 else [first]:
        read(value)
        if target.home is not None and target.reshaped_in_place:
            _warn_of_inplace_reshape()
        if len(first) > 1:  # given a list, PyPTO makes a new version of the tensor, as `tensor[:] = ...` does
            _check_no_cycle(target)
        store(target, value, offsets, replaces=len(first) == 1)


def _check_no_cycle(target: Tile) -> None:
    """Within one loop body, PyPTO takes an assemble to come before every read of its tensor."""
    run = current.run
    if target.viewed and target.viewed[0] == run.graph and (target.home is not None or target.declared_in == run.graph):
        problem = (
            f"this writes to {target.label}, which {target.viewed[1]} reads in the same loop body. PyPTO refuses "
            "that as a cycle."
        )
        fix = (
            f"to update it in place, add a parameter for the output, such as `new_{target.name}`, write to that, and "
            "pass the same torch tensor for both. Each iteration must write only the block that it read."
        )
        raise fault("cycle", problem, fix if target.home is not None else "assemble into a second pypto.tensor.")


@operation("Tensor.move", reads_all=False)
def move(target: Tile, value: Tile) -> None:
    if not isinstance(value, Tile):
        raise misuse(f"only a tensor can be assigned to a tensor, not {value!r}.", "make one with pypto.full.")
    if value is target:
        return
    if target.home is not None and _names_memory(value) and value.data.nbytes == target.data.nbytes:
        _check_dtype(target, value)
        alias.join(target, value)
        return
    if not (value.blank and target.home is None):  # `t[:] = pypto.tensor(...)` only declares `t` anew
        read(value)
    if unrolling.outlives(target):
        return unrolling.check_write(target, box_at([0] * value.dim, value.data.shape), value)
    target.assigned_in, target.carried_by = current.run.graph, value.carried_by
    if target.home is None:
        _note_if_view(target)
        if target.born is not current.run.iteration:
            reset = functools.partial(_reset_valid_shape, target, target.static, target.data.shape, here())
            current.run.iteration.on_exit.setdefault(id(target), reset)
        target.data, target.static, target.junk, target.dynamic = value.data, value.static, value.junk, value.dynamic
        target.blank, target.used, target.shared, target.history = value.blank, False, True, None
        target.unrounded = value.unrounded if value.graph == current.run.graph else None
        target.graph, target.origin, target.window = current.run.graph, this_call().flow.now, None
        return
    if value.graph != current.run.graph:
        problem = f"this value was made in another loop body. The device code then leaves {target.label} unwritten."
        warn("stale-move", problem, "use pypto.assemble with offsets of 0.")
    if value.reshaped_in_place or target.reshaped_in_place:
        _warn_of_inplace_reshape()
    if value.static[1:] != target.static[1:] or value.dim != target.dim:
        value = _laid_out_like(target, value)
    store(target, value, [0] * target.dim, whole=True)


def _names_memory(value: Tile) -> bool:
    """Whether `out[:] = value` copies nothing, but tells PyPTO that the two are one memory."""
    if value.home is not None:
        return value.scattered
    made = alias.owner_of(value).born
    return isinstance(value, alias.Alias) and (made.loop is None or made is not current.run.iteration)


def _reset_valid_shape(tile: Tile, static: Sequence[int], valid: Sequence[int], moved_at: Site) -> None:
    """Outside the loop body that assigned to it, a tensor has the valid shape that it had before that loop."""
    if tile.static == static and tile.data.shape != valid:
        cause = "a valid shape does not outlive the loop body that assigns it, so later reads take"
        fix = "read it through `pypto.view(tensor, shape, [0, 0], valid_shape=...)`."
        reset = fitted(tile, valid, cause, fix)
        if reset.junk and not tile.junk:
            reset.junk = reset.junk._replace(site=moved_at)
        tile.data, tile.junk = reset.data, reset.junk


def _laid_out_like(target: Tile, value: Tile) -> Tile:
    """`out[:] = value` lays the value out by its own shape, whatever the shape of `out`."""
    problem = f"a value of shape {list(value.static)} is assigned to all of {target.label}, of {list(target.static)}."
    fix = "give both the same shape, or write a part with pypto.assemble."
    if value.data.shape == value.static and value.data.numel() == target.data.numel():
        junk = value.junk and value.junk.at(value.junk.mask.reshape(target.static))
        return Tile(value.data.reshape(target.static), None, junk)
    if value.data.shape != target.static:
        raise fault("bounds", problem, fix)
    warn("bounds", problem, fix)
    return value


@operation("Tensor.__getitem__", reads_all=False)
def read_element(source: Tile, index: Sequence[Any]) -> Scalar:
    if source.data.dtype != torch.int32:
        raise misuse(f"only an element of an int32 tensor can be read as a scalar, not of {source.dtype.name}.")
    viewed = source.viewed
    element = view(source, [1] * source.dim, _from_the_front(index, source), valid_shape=[1] * source.dim)
    source.viewed = viewed  # a scalar is no part of the graph
    require_clean(element, "a scalar")
    is_argument = source.home is not None and not source.reshaped_in_place
    scalar = Scalar(int(element.data.item()), 0, sources=FROM_DATA if is_argument else FROM_DATA | FROM_TEMPORARY)
    if element.window:
        argument, box = element.window
        scalar.elements = (Element(argument.name, tuple(side.start for side in box), scalar.value),)
        if is_argument:
            this_call().flow.touch(Use.SCHEDULE, argument, box)
    return scalar


@operation("Tensor.__setitem__", reads_all=False)
def write_element(target: Tile, index: Sequence[Any], value: Any) -> None:
    store(target, Tile(rounded(value_of(value), torch.int32).reshape([1] * target.dim)), _from_the_front(index, target))


def _from_the_front(index: Sequence[Any], tile: Tile) -> list[Any]:
    return [i + n if isinstance(i, int) and i < 0 else i for i, n in zip(index, tile.static, strict=True)]


def require_clean(value: Tile, destination: str, site: Site | None = None) -> None:
    if junk := value.junk:
        count = f"{int(junk.mask.sum()):,} of {junk.mask.numel():,} elements"
        problem = f"{junk.cause}. That reaches {destination} at {site or here()}, in {count}."
        raise fault(junk.kind, problem, junk.fix, junk.site or site)


def _check_dtype(target: Tile, value: Tile) -> None:
    if value.data.dtype != target.data.dtype:
        problem = f"a {value.dtype.name} value is written to {target.label}, which is {target.dtype.name}."
        raise misuse(problem, "convert it with pypto.cast first.")


def store(
    target: Tile, value: Tile, given: Sequence[Any], whole: bool = False, may_race: bool = False, replaces: bool = False
) -> None:
    _check_dtype(target, value)
    offsets = [value_of(n) for n in given]
    if not value.dim == len(offsets) == target.dim:
        raise misuse(
            f"{target.label} has {target.dim} axes, but the value has {value.dim} and the offsets are {offsets}."
        )
    if value.junk and (target.home is not None or overruns(box_at(offsets, value.data.shape), target)):
        value = _narrowed(value, value.junk)
    if unrolling.outlives(target):
        return unrolling.check_write(target, box_at(offsets, value.data.shape), value) if value.data.numel() else None
    fullness.note(target, value.data.shape, value.static, written=True)
    if not value.data.numel():
        target.blank = False  # its elements are still followed as unwritten
        return
    box = box_at(offsets, value.data.shape)
    if overruns(box, target):
        check_offsets_from_data(given, target)
        if value.junk and value.junk.kind == "padding":  # the line that took it in is the one to mend
            require_clean(value, f"past the end of {target.label}")
        problem = f"this writes {describe(box)} of {target.label}, whose shape is {list(target.static)}."
        start_fix = "name the start, as in `out[0:n]`: PyPTO counts `out[:n] = ...` back from the end of `out`."
        raise fault("bounds", problem, start_fix if min(offsets) < 0 else TAIL_FIX)
    if target.home is not None:
        require_clean(value, target.label)
    make_writable(target)
    if not may_race:
        _check_overlap(target, value, box, whole)
    target.data[box] = value.data
    if target.junk or value.junk:
        mask = mask_of(target)
        mask[box] = mask_of(value)
        target.junk = (value.junk or target.junk)._replace(mask=mask)  # type: ignore[union-attr]
    if target.home is None:
        target.carried_by |= value.carried_by
    elif any(sources_of(offset) & (FROM_DATA | FROM_INDEX) == FROM_DATA for offset in given):
        target.scattered = True  # not with a loop index added: that is the start of a run, which may fall short
    log_write(target, box, whole, replaces)


def _narrowed(value: Tile, junk: Junk) -> Tile:
    """Drop a border of padding that the compiler may drop too: then no harm is proven."""
    clean = (~junk.mask).nonzero()
    if not junk.narrowable or not len(clean):
        return value
    kept = tuple(slice(last + 1) for last in clean.amax(0).tolist())
    if junk.mask[kept].any():
        return value
    problem = f"{junk.cause}. Unless the compiler narrows the result, padding is written at {here()}."
    warn("padding", problem, junk.fix, junk.site)
    return Tile(value.data[kept], value.static)


def make_writable(target: Tile) -> None:
    """Tiles are values: what was read from `target` must not change when it is written."""
    _note_if_view(target)
    target.unrounded = None
    if target.shared:
        full = fitted(target, target.static, "this write widens to", "write into a tensor with no valid_shape.")
        target.data, target.shared = full.data.clone(memory_format=torch.contiguous_format), False
        target.junk = full.junk and full.junk._replace(mask=full.junk.mask.clone(memory_format=torch.contiguous_format))


def log_write(target: Tile, box: Box, whole: bool, replaces: bool = False) -> None:
    run = this_call()
    run.clock += 1
    if not target.history:
        target.history, target.is_written = WriteLog(target.static), True
        if target.reshaped_in_place and target.home is not None:
            run.arguments.append(target)
    target.history.add(run.clock, Write(box, here(), len(run.loops), run.graph, whole, run.flow.now))
    if target.home is not None:
        run.flow.touch(Use.REPLACE if whole or replaces else Use.ASSEMBLE, target, box)
    target.blank, target.used, target.graph = False, False, run.graph


def _check_overlap(target: Tile, value: Tile, box: Box, whole: bool) -> None:
    if not target.history:
        return
    for time in target.history.times_in(box):
        other = target.history.writes[time]
        if other.graph == current.run.graph and not (whole or other.whole):
            problem = f"this writes over part of what {other.site} wrote, and PyPTO does not promise their order."
            warn("overlap", problem, "write each element once, or put the second write in a later loop.")
        loop = current.run.races_with(time)
        if not loop or loop in value.carried_by:  # a value that waits for the last iteration's is written after it
            continue
        both = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, other.box, strict=True))
        ours = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(both, box, strict=True))
        problem = (
            f"this writes {describe(both)} of {target.label}, as another iteration did at {other.site}, and the chip "
            "may run iterations in any order."
        )
        fix = f"give each iteration its own offsets. Or, {IN_TURN_FIX}"
        if target.last_read >= time:
            if not whole:  # `total[:] = total + part` is PyPTO's own way to accumulate
                warn("overlap", problem, fix)
        elif torch.isclose(target.data[both].double(), value.data[ours].double(), 0, 0, equal_nan=True).all():
            warn("overlap", f"{problem} The values agree for these inputs.", fix)
        elif loop.follows_barrier:
            fault_on_chip("overlap", f"{problem} submit_before_loop waits only once, before the first.", fix)
        else:
            raise fault("overlap", problem, fix)


def _note_if_view(target: Tile) -> None:
    if target.view_of is not None:
        this_call().assigned_views[target.step] = target, here()


def _warn_of_inplace_reshape() -> None:
    problem = "an output is written through reshape(inplace=True), which has given NaN on the chip."
    warn("inplace-reshape", problem, "reshape the torch tensor before the call.")
