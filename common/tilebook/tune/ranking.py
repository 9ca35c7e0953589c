"""What each run mode ranks tilings by."""

import abc
import contextlib
import dataclasses
import os
from typing import Any, ClassVar

import torch

from tilebook.bench.target import Target
from tilebook.check import runner
from tilebook.check.selection import Chosen
from tilebook.contract.operator import Arguments
from tilebook.runtime import backend_for, call
from tilebook.runtime.estimate import estimate
from tilebook.tiling import choice


@dataclasses.dataclass(frozen=True, order=True)
class Cost:
    microseconds: float
    # Tilings that memory bounds all have one estimate. Of those, the one that leaves the cores most slack wins.
    work_cycles: int = 0
    cycles: int | None = None


@dataclasses.dataclass
class Ranker(abc.ABC):
    """Prices the tilings of one case."""

    target: Target
    chosen: Chosen
    device: torch.device

    basis: ClassVar[str]

    def __post_init__(self) -> None:
        self.arguments: Arguments = runner.arguments_for(*self.chosen, self.device, self.runs_in)

    @property
    def runs_in(self) -> str:
        return self.target.mode

    def requests(self) -> list[choice.Request]:
        """The tilings that the operator's launch asks for, one for each entry that they would be stored under."""
        with choice.observed() as requests, backend_for(self.target.mode).kernels_off():
            call.call(self.chosen.operator, self.arguments, self.target.mode)
        return list({_entry(request.tunable, request.problem): request for request in requests}.values())

    @abc.abstractmethod
    def jobs(self, asked: int | None) -> int:
        """How many tilings to try at once."""

    @abc.abstractmethod
    def cost(self, request: choice.Request, tiling: Any, memory: int) -> Cost:
        """Called in a worker."""

    @abc.abstractmethod
    def figures(self, cost: Cost) -> dict[str, Any]:
        """The keys for a row and a stored entry. A row's `rule_cost` is in the unit of the first."""


class ByEstimate(Ranker):
    basis, runs_in = "modelled", "emu"

    def jobs(self, asked: int | None) -> int:
        return asked or len(os.sched_getaffinity(0))

    def cost(self, request: choice.Request, tiling: Any, memory: int) -> Cost:
        with forcing(request, tiling):
            found = estimate(self.chosen.operator, self.arguments, memory=memory)
        modelled = found.modelled
        return Cost(found.microseconds, sum(launch.work_cycles for launch in modelled.launches), modelled.cycles)

    def figures(self, cost: Cost) -> dict[str, Any]:
        return {"cycles": cost.cycles, "estimate_us": cost.microseconds}


def forcing(request: choice.Request, tiling: Any) -> contextlib.AbstractContextManager[Any]:
    """Gives `tiling` to the calls that would find it if it were stored, and to no other."""
    entry = _entry(request.tunable, request.problem)
    return choice.forced(lambda tunable, problem: tiling if _entry(tunable, problem) == entry else None)


def _entry(tunable: choice.Tunable[Any], problem: choice.Problem) -> tuple[Any, ...]:
    return tunable, *tunable.key("", problem).values()
