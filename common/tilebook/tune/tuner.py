"""Tunes one case: searches, checks the winner's precision, and stores it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from tilebook.check import runner
from tilebook.contract.dtypes import shape_name
from tilebook.errors import KernelError, SetupError
from tilebook.report import Row
from tilebook.tiling import store
from tilebook.tune.ranking import ByEstimate, Ranker, forcing
from tilebook.tune.search import Search
from tilebook.tune.trial import ByMeasurement

RANKERS: dict[str, type[Ranker]] = {"sim": ByEstimate, "npu": ByMeasurement}


def tune(ranker: Ranker, seconds: float, trials: float, jobs: int | None, console: Console) -> Iterator[Row]:
    """A row for each tiling that the operator's launch asks for."""
    operator, basis = ranker.chosen.operator, ranker.basis
    if not (requests := ranker.requests()):
        raise SetupError(
            f"{operator.name} asks for no tiling at this shape. Its launch must call a function marked @tunable, "
            "and the shape must not be empty."
        )
    for request in requests:
        search = Search(request, functools.partial(ranker.cost, request))
        console.print(
            f"Tuning {operator.name} {shape_name(ranker.chosen.case.shape)} by {basis} µs, up to {seconds:g} s"
        )
        interrupted = False
        try:
            search.run(seconds, ranker.jobs(jobs), functools.partial(_show_result, console, search), trials)
        except KeyboardInterrupt:
            if not search.costs:  # there is nothing to keep
                raise
            interrupted = True
            console.print("Interrupted. Checking and keeping the best so far; Ctrl-C again drops it.")

        tiling, row = _best_that_passes(search, ranker, console)
        cost, rule = search.costs[tiling], search.costs.get(request.space.rule)
        result = {"basis": basis, **ranker.figures(cost), "tiling": dataclasses.asdict(tiling)}
        tuned_on: dict[str, Any] = {
            "chip": request.chip.filed_as(basis),
            "source": request.tunable.source,
            "shape": shape_name(row["shape"]),
        }
        if basis == "measured":  # a chip's name does not always tell, and an export needs to know
            tuned_on["cube_cores"] = request.chip.cube_cores
        store.save(request.tunable.key(operator.name, request.problem) | tuned_on | result)
        gain = f", {rule.microseconds / cost.microseconds:.2f}× the rule's speed" if rule else ""
        console.print(f"Best: {tiling}, {cost.microseconds:,.1f} µs ({basis}){gain}. It passed the precision check.")
        console.print(
            f"{len(search.costs)} ranked, {len(search.failures)} failed, {len(search.dropped)} dropped as too large. "
            f"Kept for {tuned_on['chip']} in {store.path()}"
        )
        counts = {"ranked": len(search.costs), "failed": len(search.failures), "dropped": len(search.dropped)}
        by_rule = {
            "rule_us": rule and rule.microseconds,
            "rule_cost": rule and next(iter(ranker.figures(rule).values())),
        }
        yield row | result | counts | by_rule | {"interrupted": interrupted}


def _show_result(console: Console, search: Search, tiling: Any) -> None:
    count = len(search.costs) + len(search.failures)
    if tiling in search.failures:
        console.print(f"{count:4} {'failed':>10}  {tiling}: {search.failures[tiling].splitlines()[-1][-160:]}")
    else:
        best = "  best so far" * (search.ranking()[0] == tiling)
        console.print(f"{count:4} {search.costs[tiling].microseconds:10,.2f}  {tiling}{best}")


def _best_that_passes(search: Search, ranker: Ranker, console: Console) -> tuple[Any, Row]:
    for tiling in search.ranking()[:5]:
        with forcing(search.request, tiling):
            row = runner.check(*ranker.chosen, ranker.target.mode, ranker.device, gradients=False)
        if row["passed"]:
            return tiling, row
        console.print(f"{tiling} fails the precision check: {row['problem']}")
    if search.costs:
        raise KernelError("The fastest tilings all fail the precision check, so none was kept. Run `tilebook check`.")
    if search.failures:
        raise KernelError(f"No tiling ran, so none was kept. The first: {next(iter(search.failures.values()))}")
    raise SetupError("No candidate finished in time, so none was kept. Give a larger --budget.")
