"""Python variables that a loop carries from one iteration to the next."""

import collections
import itertools
from types import FrameType
from typing import Any

import pypto

from tilebook.emu import syntax
from tilebook.emu.faults import KernelFault, Site, fault, here, user_frame
from tilebook.emu.state import warn

_ONCE = "PyPTO runs the body of a pypto.loop only once, to record it"
_FIX = (
    "work the value out from the loop index. Keep a running tensor in one made before the loop, and update it with "
    "`name[:] = ...`. Or use Python's range(), which is unrolled."
)


def divergence(what: str) -> KernelFault:
    """The fault for an operation that differs from the one that an earlier iteration issued in its place."""
    problem = f"{what} at {here()} differs between iterations"
    frame = user_frame()
    while not (place := _place_of(frame)).loops and frame.f_back:
        frame = frame.f_back
    for name, line in place.carried.items():
        problem = f"`{name}` is carried from one iteration to the next, so {problem}. But {_ONCE}."
        return fault("python-state", problem, _FIX, Site(frame.f_code.co_filename, line))
    return fault("python-state", f"{problem}, through Python state or a shape that is not constant. But {_ONCE}.", _FIX)


def _place_of(frame: FrameType) -> syntax.Place:
    return syntax.place(frame.f_code.co_filename, frame.f_lineno)


class LoopWatch:
    """Looks after the variables that the trace cannot: those that only later lines use, and harmless ones."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.file, place = frame, frame.f_code.co_filename, _place_of(frame)
        self.restated = {
            name: (tensor, line)
            for name, line in place.restated.items()
            if isinstance(tensor := frame.f_locals.get(name), pypto.Tensor)
        }
        self.site, self.watched = Site(self.file, frame.f_lineno), place.read_later - self.restated.keys()
        self.carried = {name: line for name, line in place.carried.items() if place.loops[0].lineno <= line}
        self.after_first: dict[str, Any] | None = None

    def next_iteration(self) -> None:
        if self.after_first is None:
            self.after_first = self._summaries()
        for name, (tensor, line) in self.restated.items():
            # On the chip, every iteration starts from the tensor that the name had before the loop. The last
            # iteration's result is of no more use, so it becomes that tensor.
            if isinstance(result := self.frame.f_locals.get(name), pypto.Tensor):
                result.__class__, result.__dict__ = type(tensor), vars(tensor)
            problem = f"`{name}` is rebound in a loop. That works only while no condition makes PyPTO record it twice."
            warn("python-state", problem, "give the result a new name.", Site(self.file, line))

    def finish(self) -> None:
        if self.after_first is None:
            return
        for name, value in self._summaries().items():
            if value != self.after_first[name]:
                problem = f"`{name}` changes from one iteration to the next and is used after the loop. But {_ONCE}."
                if name in self.carried:
                    raise fault("python-state", problem, _FIX, Site(self.file, self.carried[name]))
                warn("python-state", problem, _FIX, self.site)

    def _summaries(self) -> dict[str, Any]:
        variables = collections.ChainMap(self.frame.f_locals, self.frame.f_globals)
        return {name: _summary(variables.get(name), name in self.carried) for name in self.watched}


def _summary(value: Any, is_carried: bool) -> Any:
    """Enough of a value to see it change. A container can be changed where the loop's own lines do not show it."""
    if isinstance(value, list | set | dict):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, 64)
        return len(value), [repr(item) for item in items if isinstance(item, int | float)]
    if not is_carried:
        return None
    if hasattr(value, "form"):
        return value.form
    return _summary(vars(value), True) if hasattr(value, "__dict__") else repr(value)
