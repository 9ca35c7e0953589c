"""One kernel call, from its arguments to the checks on what it wrote."""

import dis
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import pypto
import torch

from tilebook.ascend import cache_key, compiles, private
from tilebook.emu import alias, arguments, bodies, hooks, races, releases, syntax, temporaries
from tilebook.emu.call import Call, this_call
from tilebook.emu.faults import Site, fault, raised_at
from tilebook.emu.ops.memory import require_clean
from tilebook.emu.outputs import Written
from tilebook.emu.policy import Audience
from tilebook.emu.redirect import emulating
from tilebook.emu.scalar import Scalar
from tilebook.emu.state import warn
from tilebook.emu.tile import Tile
from tilebook.environment import versions

_WRITE_FIX = "write the result with `out[:] = ...` or pypto.assemble."


def launch(
    kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], audience: Audience = Audience.CHECK
) -> list[Written]:
    """Run a call of a jit kernel, and say what it wrote."""
    source = private.source_function(kernel)
    code = source.__code__
    site = bodies.definition(code)
    if any(isinstance(note, str) and "ensor" in note for note in source.__annotations__.values()):
        problem = "the annotations are strings, so PyPTO sees no tensor among the parameters."
        raise fault("argument", problem, "remove `from __future__ import annotations` from this file.", site)
    tensors, options, annotations = private.split_arguments(kernel, args, kwargs)
    private.check_annotations_if_asked(kernel, tensors, annotations)
    captured = private.captured_names(kernel)

    def body(tiles: list[Tile], axes: Mapping[str, Scalar]) -> None:
        _check_cache_key(code, options, captured, site)
        blame = compiles.ON_HOST.add(cache_key.key_of(kernel, args, kwargs))
        if blame and audience is not Audience.CHECK:  # which tries many sizes and tilings on purpose
            warn("recompile", *blame, site)
        bodies.call(source, [*tiles, *options.values()], axes, captured)
        wrote = any(map(_is_output, this_call().arguments))
        for tile in tiles:
            if tile.name not in _mentioned(code) and wrote and tile.data.numel() and not hooks.is_filled(tile.data):
                warn("unwritten", f"{code.co_name} never mentions its argument {tile.label}.", _WRITE_FIX, site)

    return execute(code.co_name, site, code.co_varnames, tensors, annotations, body, audience)


def execute(
    name: str,
    site: Site,
    parameters: Sequence[str],
    tensors: Sequence[Any],
    annotations: Sequence[Any],
    body: Callable[[list[Tile], Mapping[str, Scalar]], None],
    audience: Audience,
) -> list[Written]:
    """Run a kernel's `body` on tiles of `tensors` and the sizes of their named axes."""
    run = Call(audience)
    with emulating(run), torch.autocast("cpu", enabled=False):
        tiles, axes = arguments.as_tiles(parameters, tensors, annotations, site)
        run.arguments += tiles
        try:
            body(tiles, axes)
        except AttributeError as error:
            if error.obj is not pypto or error.name not in releases.LACKING:
                raise
            needed, installed = releases.LACKING[error.name], versions.require_tried().name
            problem = f"pypto.{error.name} needs {needed}, and this check is for PyPTO {installed}."
            fix = f"build it from the operations of {installed}, or run the script with `tilebook run`, which has it."
            raise fault("release", problem, fix, raised_at(error)) from None
        arguments.check_empty(tiles, site)
        outputs = [tile for tile in run.arguments if _is_output(tile)]
        written = [_finished(tile, len(outputs) > 1) for tile in outputs]
        _check_views(run)
        written += _unreached_outputs(run, tiles, name, site)
        races.check(run.flow)
        if versions.require_tried().overlaps_temporaries and not hooks.needs_later_release():
            temporaries.check(run)
    return written


def _is_output(tile: Tile) -> bool:
    return bool(tile.history or _joined_at(tile))


def _joined_at(tile: Tile) -> Site | None:
    return tile.joined_at if isinstance(tile, alias.Alias) else None


def _finished(argument: Tile, has_other_outputs: bool) -> Written:
    """Bring an output's values to the caller's memory."""
    assert argument.home is not None
    joined_at = _joined_at(argument)
    tile = alias.owner_of(argument) if joined_at else argument
    home, data, log = argument.home.view(tile.static), tile.data, tile.history
    writes = list(log.writes.values()) if log else []
    is_partial = log and not log.is_complete() and (tile.junk or not joined_at)
    boxes = [write.box for write in writes] if is_partial else None
    if data.data_ptr() != home.data_ptr():
        for box in boxes or [()]:
            if junk := tile.junk:
                require_clean(Tile(data[box], None, junk.at(junk.mask[box])), argument.label, joined_at)
            home[box] = data[box]
    is_scratch = has_other_outputs and log and tile.last_read >= min(log.writes) and not joined_at
    # With no loop there is no tail to drop. Where the data choose what is written, the caller's values are the rest.
    is_patch = ((len(writes) == 1 and not writes[0].depth) or this_call().chose_by_data) and hooks.is_filled(home)
    is_whole = is_scratch or is_patch or tile.scattered
    return Written(argument.name, home, None if is_whole else boxes, joined_at or writes[-1].site)


def _check_cache_key(code: CodeType, options: Mapping[str, Any], captured: Mapping[str, Any], site: Site) -> None:
    """On the chip, a kernel compiled for one value is reused for any other that gives the same key."""
    for name, value in options.items():
        if (
            type(value).__repr__ is object.__repr__
            and type(value).__str__ is object.__str__
            and not private.is_nested_function(value)
        ):
            problem = f"PyPTO caches the kernel by `str({name})`, which shows its address and not what it holds."
            warn("cache-key", problem, "pass numbers, strings, tuples or a frozen dataclass.", site)
    if unseen := [name for name in code.co_freevars if name not in captured]:
        problem = (
            f"PyPTO's cache key leaves out `{unseen[0]}`, so kernels made with other values of it can be mixed up."
        )
        warn("cache-key", problem, "pass it as an argument, or write `@pypto.frontend.jit()` in the factory.", site)


def _check_views(run: Call) -> None:
    for view, site in run.assigned_views.values():
        if not view.used and view.view_of is not None:
            label = view.view_of.label
            problem = f"this writes to a view of {label}, which is a copy: {label} itself does not change."
            fix = "write with `pypto.assemble(value, offsets, tensor)`, or `tensor[a:b, c:d] = value`."
            if view.view_of.home is not None and not view.view_of.history:
                raise fault("view-write", problem, fix, site)
            warn("view-write", problem, fix, site)


def _unreached_outputs(run: Call, tiles: list[Tile], name: str, site: Site) -> list[Written]:
    """The outputs that this call's loops and conditions passed over altogether."""
    wrote_nothing = not any(map(_is_output, run.arguments))
    if wrote_nothing and not (run.had_empty_loop or run.had_condition):
        raise fault("unwritten", f"{name} wrote none of its arguments.", _WRITE_FIX, site)
    if not (wrote_nothing or run.had_empty_loop):
        return []
    targets = syntax.place(*site).written
    missed = [tile for tile in tiles if tile.name in targets and not (tile.is_written or _joined_at(tile))]
    if wrote_nothing and not missed:  # a helper function does the writing; outputs come last by convention
        missed = tiles[-1:]
    return [Written(tile.name, tile.data, [], site) for tile in missed if tile.data.numel()]


@functools.lru_cache(maxsize=256)
def _mentioned(code: CodeType) -> set[str]:
    return {i.argval for i in dis.get_instructions(code) if "FAST" in i.opname} | set(code.co_cellvars)
