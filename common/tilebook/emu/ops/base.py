"""What all operations share: registration, the record of the trace, reads, and fitting valid shapes together."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pypto
import torch

from tilebook.emu.call import this_call
from tilebook.emu.dataflow import Use
from tilebook.emu.faults import fault, here
from tilebook.emu.ops.widening import WIDENED, in_fp32
from tilebook.emu.python_state import divergence
from tilebook.emu.scalar import Scalar, constant_of
from tilebook.emu.state import warn
from tilebook.emu.tile import OPERATIONS, Junk, Tile
from tilebook.emu.trace import Diverged
from tilebook.emu.writes import Box, WriteLog, box_at
from tilebook.errors import TilebookError

IN_TURN_FIX = "to make iterations take turns, put the body in `for _ in pypto.loop(1, submit_before_loop=True):`."

Function = TypeVar("Function", bound=Callable[..., Any])


def stands_for(*names: str) -> Callable[[Function], Function]:
    """Register a function that leaves nothing in the trace."""

    def register(function: Function) -> Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def operation(name: str, *, reads_all: bool = True) -> Callable[[Function], Function]:
    """Register a tensor operation. One that reads only part of its operands, or writes them, calls `read` itself."""

    def register(function: Function) -> Function:
        compute = in_fp32(function) if name in WIDENED else function

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            operands: list[Tile] = []
            run = this_call()
            if not run.body.frame:
                run.body.find_frame()
            run.flow.begin(name, run.graph)
            try:
                step = run.trace.record((name, _forms(args, operands), kwargs and _forms(kwargs, operands)))
                if reads_all:
                    for operand in operands:
                        read(operand)
                result = compute(*args, **kwargs)
            except Diverged:
                raise divergence(f"pypto.{name}") from None
            except TilebookError:
                raise
            except (RuntimeError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
                raise misuse(f"pypto.{name} cannot take these arguments: {error}") from error
            if isinstance(result, Scalar):
                result.form = hash((name, step.number))
            for part in result if isinstance(result, list) else (result,):
                if isinstance(part, Tile):
                    part.origin = run.flow.now if part.step < 0 else part.origin
                    part.numbered(step)
                    for operand in operands:
                        if operand.carried_by:
                            part.carried_by |= operand.carried_by
            return result

        OPERATIONS[name] = traced
        return function

    return register


def misuse(problem: str, fix: str = "check the operands' shapes and dtypes against PyPTO's page on it.") -> Exception:
    return fault("operands", problem, fix)


def _forms(value: Any, tiles: list[Tile]) -> Any:
    """What PyPTO's record would hold of `value`. Gathers the tiles in it on the way."""
    if isinstance(value, Tile):
        tiles.append(value)
        return value.form
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _forms(item, tiles) for item in value]
    if isinstance(value, Scalar):
        return (value.form,)
    if hasattr(value, "__members__"):  # one of PyPTO's enums, whose names are slow to get
        return type(value), int(value)
    if isinstance(value, dict):
        return {key: _forms(item, tiles) for key, item in value.items()}
    if isinstance(value, pypto.Element):
        return value.dtype.name, repr(value.value)
    if isinstance(value, pypto.Tensor | torch.Tensor):
        raise misuse("this tensor was made outside the kernel.", "pass it to the kernel as an argument.")
    return repr(value)


def read(tile: Tile, box: Box | None = None, loads: bool = True) -> None:
    """Note a read of all of `tile`, or of a window of it, and check that it may be read now."""
    run = this_call()
    if tile.blank and (box is None or all(side.start < side.stop for side in box)):
        raise fault(
            "uninitialised",
            f"{tile.label} is read, but nothing has written it: pypto.tensor only declares one.",
            "write it first, or make it with pypto.zeros or pypto.full.",
        )
    if tile.history:
        _check_order(tile, tile.history, box or box_at([0] * tile.dim, tile.static))
    _note_in_dataflow(tile, box, loads)
    if tile.assigned_in >= 0:
        tile.carried_by |= {loop for loop in run.loops if tile.assigned_in in loop.earlier_graphs}
    if box is None:
        tile.shared = True
        if tile.junk and tile.history:
            tile.junk = tile.junk.at(tile.junk.mask)
    tile.last_read, tile.used = run.clock, True


def _note_in_dataflow(tile: Tile, box: Box | None, loads: bool) -> None:
    run = this_call()
    if tile.window:
        run.flow.wait_for(run.flow.operations[tile.origin].waits_for)  # a view of an argument is no work of its own
    else:
        run.flow.wait_for([tile.origin])
    tile.last_reader = run.flow.now
    if tile.home is None and not (tile.dynamic or tile.window) and tile.graph != run.graph:
        run.slot_bytes = max(run.slot_bytes, tile.nbytes)
    if loads and tile.window:
        run.flow.touch(Use.READ, *tile.window)
    elif loads and tile.home is not None:
        run.flow.touch(Use.READ, tile, box or box_at([0] * tile.dim, tile.static))
    is_watched = tile.home is not None or tile.history
    if is_watched and (not tile.viewed or tile.viewed[0] != run.graph):
        tile.viewed = run.graph, here()


def _check_order(tile: Tile, history: WriteLog, box: Box) -> None:
    run, last = this_call(), next(reversed(history.writes.values()))
    for time in history.times_in(box):
        write = history.writes[time]
        run.flow.wait_for([write.operation])
        if not write.whole and run.races_with(time):
            problem = (
                f"this reads what another iteration wrote at {write.site}, but the chip may run them side by side."
            )
            warn("loop-order", problem, IN_TURN_FIX)
        elif tile.dynamic and not write.whole and time > run.barrier and write.graph not in (run.graph, last.graph):
            problem = (
                f"{tile.label} has a dynamic axis, so this read waits only for the last iteration that wrote to it, "
                f"and not for the one that wrote these elements at {write.site}."
            )
            warn("loop-order", problem, "give this loop `submit_before_loop=True`.")


def constants(numbers: Sequence[Any]) -> list[int]:
    return [number if type(number) is int else constant_of(number) for number in numbers]


def number_of(value: Any) -> int | float:
    """The Python number in a scalar operand."""
    if isinstance(value, pypto.Element):
        return value.value
    if isinstance(value, pypto.SymbolicScalar):
        return constant_of(value)
    if not isinstance(value, int | float):
        raise TypeError(f"expected a tensor or a number, got {type(value).__name__}")
    return value


def rounded(value: int | float, dtype: torch.dtype) -> torch.Tensor:
    """A scalar as the chip gets it: in the tensor's dtype."""
    return _rounded(value, math.copysign(1, value), dtype)


@functools.lru_cache(maxsize=1024)
def _rounded(value: int | float, _sign: float, dtype: torch.dtype) -> torch.Tensor:  # the sign tells 0.0 from -0.0
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu").to(dtype)


def mask_of(tile: Tile) -> torch.Tensor:
    return tile.junk.mask if tile.junk else torch.zeros_like(tile.data, dtype=torch.bool)


def spread(tiles: Sequence[Tile], where: Callable[..., torch.Tensor]) -> Junk | None:
    """The junk in a result, given the function that takes the operands' masks to the result's."""
    sources = [tile.junk for tile in tiles if tile.junk]
    if not sources:
        return None
    mask = where(*map(mask_of, tiles))
    sources.sort(key=lambda junk: junk.narrowable)
    if sources[-1].narrowable and not sources[0].narrowable:
        # If the compiler narrows the result, it drops whatever other junk lies in the same border.
        border = where(*(mask_of(tile) & bool(tile.junk and tile.junk.narrowable) for tile in tiles))
        if torch.equal(border, mask):
            return sources[-1].at(mask)
    return sources[0].at(mask)


def fitted(tile: Tile, valid: Sequence[int], cause: str, fix: str, narrowable: bool = False) -> Tile:
    """`tile` cut or stretched to a valid shape. What stretching adds is junk, for the reason given."""
    if tile.data.shape == tuple(valid):
        return tile
    kept = tuple(slice(min(have, want)) for have, want in zip(tile.data.shape, valid, strict=True))
    data = tile.data[kept]
    if data.shape == tuple(valid):
        return Tile(data, tile.static, tile.junk and tile.junk.at(tile.junk.mask[kept]))
    padded, mask = data.new_zeros(tuple(valid)), data.new_ones(tuple(valid), dtype=torch.bool)
    padded[kept], mask[kept] = data, mask_of(tile)[kept]
    cause = f"{cause} {list(valid)} of a tensor whose valid shape is {list(tile.data.shape)}"
    earlier = tile.junk and tile.junk.at(tile.junk.mask[kept])
    return Tile(padded, tile.static, (earlier or Junk(mask, "padding", cause, fix, here(), narrowable)).at(mask))
