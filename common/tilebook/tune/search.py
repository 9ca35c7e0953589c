"""Searches a sample's tilings for one problem, likeliest first, in worker processes."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilebook.ascend.worker import Worker
from tilebook.environment.processes import available_memory
from tilebook.errors import TilebookError
from tilebook.tiling.choice import Request
from tilebook.tune import moves

# Once all that is near the best has been tried, the search ends after this many far moves that bring no gain.
PATIENCE = 30


@dataclasses.dataclass
class Search:
    """`cost(tiling, memory_limit)` runs in a worker, and gives anything that sorts.

    What was found stays here if the search is cut short.
    """

    request: Request
    cost: Callable[[Any, int], Any]
    costs: dict[Any, Any] = dataclasses.field(default_factory=dict)
    failures: dict[Any, str] = dataclasses.field(default_factory=dict)
    dropped: set[Any] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._space = self.request.space
        # The tiling in use comes first, so that a second search never does worse than the first.
        self._declared: Iterator[Any] = itertools.chain([self.request.tiling, self._space.rule], self._space.others)
        self._started: set[Any] = set()
        self._far_moves: dict[Any, int] = {}  # how many were made from each tiling

    def ranking(self) -> list[Any]:
        return sorted(self.costs, key=self.costs.__getitem__)

    def run(self, seconds: float, jobs: int, on_result: Callable[[Any], None], trials: float = math.inf) -> None:
        deadline, memory = time.monotonic() + seconds, available_memory() * 3 // 4 // jobs
        running: dict[Any, Worker] = {}
        try:
            while time.monotonic() < deadline:
                while (
                    len(running) < jobs and len(self._started) < trials and (tiling := self.next_tiling()) is not None
                ):
                    running[tiling] = self._start(tiling, memory)
                if not running:
                    break
                while time.monotonic() < deadline and not any(worker.done() for worker in running.values()):
                    time.sleep(0.02)
                for tiling in [tiling for tiling, worker in running.items() if worker.done()]:
                    with running.pop(tiling) as worker:
                        try:
                            self.costs[tiling] = worker.result()
                        except TilebookError as error:
                            self.failures[tiling] = str(error)
                    on_result(tiling)
        finally:
            for worker in running.values():
                worker.close()

    def next_tiling(self) -> Any:
        """One that fits and was not given before, or None if the results so far leave nothing to try."""
        ranking, vary = self.ranking() or [self.request.tiling], self._space.vary
        tiling = self._first_new(itertools.chain(self._declared, moves.near(ranking, vary)))
        if tiling is None and (made := self._far_moves.get(ranking[0], 0)) < PATIENCE:
            self._far_moves[ranking[0]] = made + 1
            tiling = self._first_new(moves.far(ranking[0], vary))
        return tiling

    def _first_new(self, tilings: Iterable[Any]) -> Any:
        for tiling in tilings:
            if not self._space.fits(tiling):
                self.dropped.add(tiling)
            elif tiling not in self._started:
                self._started.add(tiling)
                return tiling
        return None

    def _start(self, tiling: Any, memory: int) -> Worker:
        return Worker(lambda: self.cost(tiling, memory), memory=memory)
