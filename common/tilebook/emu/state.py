"""What one kernel call knows while it runs. Each thread has its own."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tilebook.emu.faults import Site, here
from tilebook.emu.policy import Audience, emit_warning
from tilebook.emu.trace import Trace


@dataclass(eq=False)
class Loop:
    """An open pypto.loop. Its times are readings of `Run.clock`."""

    began: int
    iteration_began: int
    follows_barrier: bool
    earlier_graphs: range = range(0)  # the values of `Run.graph` in the iterations that have ended


class Overshoot(NamedTuple):
    """An iteration that the chip runs, though the loop's range does not have it: see `unrolling`."""

    value: int
    cause: str
    fix: str
    site: Site


@dataclass
class Iteration:
    loop: Loop | None = None  # None outside every loop
    overshoot: Overshoot | None = None  # this iteration, or one around it
    path: int | None = None  # once it has ended: which way it went through the loop's body
    on_exit: dict[int, Callable[[], None]] = field(default_factory=dict)  # by the id of the tile that each resets


@dataclass
class Body:
    """The kernel or frontend.function that is running: one that PyPTO's parser reads, unlike a plain helper."""

    code: CodeType | None = None
    is_parsed: bool = False  # held to the parser's rules, which takes its source
    frame: FrameType | None = None  # kept from its first operation, to see its variables once it has returned
    assigned_in: dict[str, int] = field(default_factory=dict)  # for each variable, the last graph that assigned it

    def find_frame(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not self.code:
            frame = frame.f_back
        self.frame = frame


@dataclass
class Run:
    audience: Audience = Audience.CHECK
    is_sketch: bool = False  # on zeros, only to make a block's variables: see `hosting.graphs`
    trace: Trace = field(default_factory=Trace)
    loops: list[Loop] = field(default_factory=list)
    iteration: Iteration = field(default_factory=Iteration)
    settings: dict[str, Any] = field(default_factory=dict)
    outer_settings: list[dict[str, Any]] = field(default_factory=list)  # one for each open pypto.options
    clock: int = 0  # counts writes to memory
    barrier: int = 0  # the clock at the last submit_before_loop: the writes up to it have landed
    graph: int = 0  # goes up wherever a loop begins, turns or ends, as PyPTO starts a new graph there
    had_empty_loop: bool = False
    had_condition: bool = False
    chose_by_data: bool = False  # whether some condition depended on a tensor's values
    body: Body = field(default_factory=Body)
    warned: set[tuple[str, Site]] = field(default_factory=set)

    def races_with(self, write: int) -> Loop | None:
        """The loop, if any, of which another iteration made the write at that time and may run beside this one."""
        racing = (loop for loop in self.loops if loop.began < write <= loop.iteration_began)
        return next(racing, None) if write > self.barrier else None


class _Current(threading.local):
    run: Run = None  # type: ignore[assignment]  # None only outside a kernel, where nothing but `redirect` looks


current = _Current()


def fault_on_chip(kind: str, problem: str, fix: str, site: Site | None = None) -> None:
    """The chip would go wrong, but emu's own values are right. So a program that only wants those is only warned."""
    warn(kind, problem, fix, site, fatal=current.run.audience is not Audience.PROGRAM)


def warn(kind: str, problem: str, fix: str, site: Site | None = None, fatal: bool = False) -> None:
    """Warn once in a call for each line, however often a loop passes it."""
    site = site or here()
    if (kind, site) not in current.run.warned and not (current.run.is_sketch or current.run.iteration.overshoot):
        current.run.warned.add((kind, site))
        emit_warning(kind, problem, fix, site, fatal)
