"""Holds every iteration of a loop to the operations of the first.

PyPTO runs a loop's Python body once for each path through its conditions, and the chip replays that record. We run
the body in every iteration. The two agree exactly when each iteration on a path issues the same operations on the
same operands, so comparing those finds any Python state that matters, wherever it is kept.
"""

import itertools
import sys
from collections.abc import Hashable
from types import FrameType
from typing import Any

_step_numbers = itertools.count()


class Step:
    """A place in the record: the operation issued there, and what follows for each outcome of it."""

    __slots__ = ("following", "number", "operation")

    def __init__(self) -> None:
        self.number = next(_step_numbers)
        self.operation: Any = None
        self.following: dict[Hashable, Step] = {}

    def then(self, outcome: Hashable) -> "Step":
        return self.following.get(outcome) or self.following.setdefault(outcome, Step())


class Diverged(Exception):
    """This iteration issued another operation than an earlier one did at the same place."""


class Trace:
    def __init__(self) -> None:
        self.position = Step()

    def record(self, operation: Any, outcome: Hashable = None) -> Step:
        step = self.position
        if in_debugger():
            return Step()
        if step.operation is None:
            step.operation = operation
        elif step.operation != operation:
            raise Diverged
        self.position = step.then(outcome)
        return step


def in_debugger() -> bool:
    """Whether this was typed at a pdb prompt, and so is no part of the kernel."""
    frame: FrameType | None = sys._getframe() if sys.gettrace() else None
    while frame and frame.f_globals.get("__name__") != "bdb":
        frame = frame.f_back
    # `python -m pdb` has a bdb frame under the whole script; only a stop has one that the tracer called.
    return frame is not None and frame.f_code.co_name.startswith(("dispatch_", "trace_dispatch"))
