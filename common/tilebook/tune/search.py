"""Searches a sample's tilings for one problem, likeliest first, in worker processes."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from tilebook.ascend.worker import Worker, available_memory
from tilebook.errors import TilebookError
from tilebook.tiling.choice import Request

# The search ends early once this many candidates in a row have brought no gain.
PATIENCE = 30


@dataclasses.dataclass
class Search:
    """`cost(tiling, memory_limit)` runs in a worker. What was found stays here if the search is cut short."""

    request: Request
    cost: Callable[[Any, int], float]
    costs: dict[Any, float] = dataclasses.field(default_factory=dict)
    failures: dict[Any, str] = dataclasses.field(default_factory=dict)
    dropped: set[Any] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._space = self.request.space
        # The tiling in use comes first, so that a second search never does worse than the first.
        self._declared: Iterator[Any] = itertools.chain([self.request.tiling, self._space.rule], self._space.others)
        self._started: set[Any] = set()

    def ranking(self) -> list[Any]:
        return sorted(self.costs, key=self.costs.__getitem__)

    def run(self, seconds: float, jobs: int, on_result: Callable[[Any], None]) -> None:
        deadline, memory = time.monotonic() + seconds, available_memory() * 3 // 4 // jobs
        running: dict[Any, Worker] = {}
        since_gain = 0
        try:
            while time.monotonic() < deadline and since_gain < PATIENCE:
                while len(running) < jobs and (tiling := self._next()) is not None:
                    running[tiling] = self._start(tiling, memory)
                if not running:
                    break
                time.sleep(0.02)
                for tiling in [tiling for tiling, worker in running.items() if worker.done()]:
                    best = min(self.costs.values(), default=math.inf)
                    with running.pop(tiling) as worker:
                        try:
                            self.costs[tiling] = worker.result()
                        except TilebookError as error:
                            self.failures[tiling] = str(error)
                    since_gain = 0 if self.costs.get(tiling, math.inf) < best else since_gain + 1
                    on_result(tiling)
        finally:
            for worker in running.values():
                worker.close()

    def _start(self, tiling: Any, memory: int) -> Worker:
        self._started.add(tiling)
        return Worker(lambda: self.cost(tiling, memory), memory=memory)

    def _next(self) -> Any:
        for tiling in itertools.chain(self._declared, self._neighbours()):
            if not self._space.fits(tiling):
                self.dropped.add(tiling)
            elif tiling not in self._started:
                return tiling
        return None

    def _neighbours(self) -> Iterator[Any]:
        """The best so far with one field changed, smallest changes first."""
        best = next(iter(self.ranking()), self.request.tiling)
        changes = [(field, value) for field, values in self._space.vary.items() for value in values]
        changes.sort(key=lambda change: _distance(getattr(best, change[0]), change[1]))
        return (dataclasses.replace(best, **{field: value}) for field, value in changes)


def _distance(a: Any, b: Any) -> float:
    if isinstance(a, int) and isinstance(b, int):
        return abs(math.log2(max(a, 0.5) / max(b, 0.5)))
    return 1.0
