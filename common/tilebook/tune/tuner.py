"""Tunes one case: searches, checks the winner's precision, and stores it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console

from tilebook.ascend import costmodel
from tilebook.check import runner
from tilebook.check.selection import Chosen
from tilebook.contract.dtypes import shape_name
from tilebook.errors import KernelError, SetupError
from tilebook.report import Row
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import choice, store
from tilebook.tune import trial
from tilebook.tune.search import Search


def tune(chosen: Chosen, mode: str, device: torch.device, seconds: float, jobs: int, console: Console) -> Iterator[Row]:
    """A row for each @tunable that the operator's launch consults."""
    operator = chosen.operator
    arguments = runner.arguments_for(*chosen, torch.device("cpu"))
    requests = trial.requests_of(chosen, mode, device)
    if not requests:
        raise SetupError(
            f"{operator.name} asks for no tiling at this shape. Its launch must call a function marked @tunable, "
            "and the shape must not be empty."
        )
    basis, unit = ("measured", "µs") if mode == "npu" else ("modelled", "cycles")

    for request in {request.tunable: request for request in requests}.values():

        def modelled_cycles(tiling: Any, memory: int, request: choice.Request = request) -> float:
            with choice.forced({request.tunable: tiling}):
                return costmodel.model(kernel_calls(operator, arguments), memory=memory).cycles

        search = Search(request, functools.partial(_measured_us, chosen, request) if mode == "npu" else modelled_cycles)
        console.print(f"Tuning {operator.name} {shape_name(chosen.case.shape)} by {basis} {unit}, up to {seconds:g} s")
        interrupted = False
        try:
            search.run(seconds, jobs, functools.partial(_show_result, console, search))
        except KeyboardInterrupt:
            interrupted = True
            console.print("Interrupted. Checking and keeping the best so far; Ctrl-C again drops it.")

        tiling, row = _best_that_passes(search, chosen, mode, device, console)
        cost, rule_cost = search.costs[tiling], search.costs.get(request.space.rule)
        result = {"basis": basis, "time_us" if mode == "npu" else "cycles": cost, "tiling": dataclasses.asdict(tiling)}
        key = request.tunable.key(operator.name, request.problem)
        tuned_on = {
            "chip": request.chip.filed_as(basis),
            "source": request.tunable.source,
            "shape": shape_name(row["shape"]),
        }
        store.save(key | tuned_on | result)
        gain = f", {rule_cost / cost:.2f}× the rule's speed" if rule_cost else ""
        console.print(f"Best: {tiling}, {cost:,.6g} {unit} ({basis}){gain}. It passed the precision check.")
        console.print(
            f"{len(search.costs)} ranked, {len(search.failures)} failed, {len(search.dropped)} dropped as too large. "
            f"Kept in {store.path()}"
        )
        counts = {"ranked": len(search.costs), "failed": len(search.failures), "dropped": len(search.dropped)}
        yield row | result | counts | {"rule_cost": rule_cost, "interrupted": interrupted}


def _measured_us(chosen: Chosen, request: choice.Request, tiling: Any, _memory: int) -> float:
    return trial.measure_in_new_process(chosen, request.tunable, tiling)


def _show_result(console: Console, search: Search, tiling: Any) -> None:
    count = len(search.costs) + len(search.failures)
    if tiling in search.failures:
        console.print(f"{count:4} {'failed':>12}  {tiling}: {search.failures[tiling].splitlines()[-1][-160:]}")
    else:
        best = "  best so far" * (search.ranking()[0] == tiling)
        console.print(f"{count:4} {search.costs[tiling]:12,.10g}  {tiling}{best}")


def _best_that_passes(
    search: Search, chosen: Chosen, mode: str, device: torch.device, console: Console
) -> tuple[Any, Row]:
    for tiling in search.ranking()[:5]:
        with choice.forced({search.request.tunable: tiling}):
            row = runner.check(*chosen, mode, device)
        if row["passed"]:
            return tiling, row
        console.print(f"{tiling} fails the precision check: {row['problem']}")
    if search.costs:
        raise KernelError("The fastest tilings all fail the precision check, so none was kept. Run `tilebook check`.")
    if search.failures:
        raise KernelError(f"No tiling compiled, so none was kept. The first: {next(iter(search.failures.values()))}")
    raise SetupError("No candidate finished in time, so none was kept. Give a larger --budget.")
