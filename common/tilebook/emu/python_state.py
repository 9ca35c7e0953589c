"""Python variables that a loop carries from one iteration to the next."""

import ctypes
from types import FrameType
from typing import Any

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
        self.restated = {name: (frame.f_locals.get(name), line) for name, line in place.restated.items()}
        own = {name: line for name, line in place.carried.items() if place.loops[0].lineno <= line}
        self.watched = {name: own[name] for name in own.keys() & place.read_later - self.restated.keys()}
        self.after_first: dict[str, Any] | None = None

    def next_iteration(self) -> None:
        if self.after_first is None:
            self.after_first = self._summaries()
        for name, (value, line) in self.restated.items():
            # On the chip, every iteration starts from the tensor that the name had before the loop.
            self.frame.f_locals[name] = value
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)
            problem = f"`{name}` is rebound in a loop. That works only while no condition makes PyPTO record it twice."
            warn("python-state", problem, "give the result a new name.", Site(self.file, line))

    def finish(self) -> None:
        for name, value in self._summaries().items():
            if self.after_first and value != self.after_first[name]:
                problem = f"`{name}` changes from one iteration to the next and is used after the loop. But {_ONCE}."
                raise fault("python-state", problem, _FIX, Site(self.file, self.watched[name]))

    def _summaries(self) -> dict[str, Any]:
        variables = {**self.frame.f_globals, **self.frame.f_locals} if self.watched else {}
        return {name: _summary(variables.get(name)) for name in self.watched}


def _summary(value: Any) -> Any:
    if isinstance(value, list | set | dict):
        return len(value)
    return repr(value) if isinstance(value, int | float | str) else getattr(value, "form", None)
