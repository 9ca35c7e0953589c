"""Why a launch leaves the cores idle, as far as its tasks tell, and what to try."""

import collections
import operator
import statistics
from typing import NamedTuple

from tilebook.ascend.taskgraph import Batch, Task, TaskGraph, last_first
from tilebook.bench.stages import core_count
from tilebook.tiling import chip

HANDOVER_CYCLES = 2881  # the model's scheduler looks for finished tasks this often
SHORT_CYCLES = 6000  # a task that is shorter is mostly its fixed costs
FEWEST_ITERATIONS, MOST_ITERATIONS = 10, 128  # that run side by side, if they have temporaries and if they have none
_MOSTLY = 0.6
_STITCH = 'Add "stitch_function_max_num": 128 to the runtime options. The workspace grows with it.'


class Cause(NamedTuple):
    name: str
    evidence: str
    advice: str


class _Chain(NamedTuple):
    """Tasks of which each waits for the one before."""

    cycles: int = 0
    tasks: int = 0
    iterations: int = 0
    cubes: int = 0  # of its tasks
    reuses: int = 0  # waits of an iteration for the memory of a much earlier one in its loop


def cause(graph: TaskGraph) -> Cause:
    """Each batch has one cause. The one that covers the most time wins, with its longest batch as the evidence."""
    found = collections.defaultdict(list)
    start = 0
    for batch in graph.batches:
        if tasks := [task for task in batch.values() if task.cores]:
            end = max(task.end for task in tasks)
            each = _of_batch(graph, batch, tasks, end - start)
            found[each.name].append((end - start, each))
            start = end
    return max(max(found.values(), key=lambda causes: sum(cycles for cycles, _ in causes)))[1]


def _of_batch(graph: TaskGraph, batch: Batch, all_tasks: list[Task], cycles: int) -> Cause:
    kind = max(("vector", "cube"), key=lambda kind: _cycles_a_core(all_tasks, kind))
    tasks, cores = [task for task in all_tasks if task.cores == kind], core_count(kind)
    length = statistics.mean(task.end - task.start for task in tasks)
    counted = f"{_some(len(tasks), f'{kind} task')} of {_us(length)} for {cores} cores"
    counted += " in one batch" * (len(graph.batches) > 1)
    filled = _cycles_a_core(all_tasks, kind) >= _MOSTLY * cycles
    chain, iterations = _longest_chain(batch), _iterations(batch)
    chained = chain.tasks > 1 and chain.cycles >= cycles / 2 and not filled
    waits = chained and chain.tasks > 2  # a single wait is the cause only where nothing else is
    waiting = Cause("a chain of waits", f"{chain.tasks} tasks each wait for the one before", _to_shorten(chain))
    serial = chain.iterations > max(2, _MOSTLY * iterations)  # then no larger batch would start a task sooner
    batches = f"{len(graph.batches)} batches, of up to {_some(max(map(_iterations, graph.batches)), 'iteration')}"

    if waits and chain.reuses:
        evidence = f"only {FEWEST_ITERATIONS} or so iterations have room for their temporaries at a time"
        return Cause("small batches", evidence, _STITCH)
    if len(graph.batches) > 1 and iterations < MOST_ITERATIONS and not filled and (waits or len(tasks) < cores):
        if graph.has_barrier and len(graph.batches) > 2:
            advice = "Each loop with submit_before_loop=True ends a batch. Keep it only where the result needs it."
            return Cause("small batches", batches, advice)
        if not graph.has_barrier and not serial and batch is not graph.batches[-1]:
            return Cause("small batches", batches, _STITCH)
    if waits:
        return waiting
    if (len(tasks) > 2 * cores and length < SHORT_CYCLES) or (len(tasks) > 4 * cores and not filled):
        merge = "merge_tiles(n) or sg_set_scope=1" if any(task.successors for task in tasks) else "merge_tiles(n)"
        how = "Use larger cube tiles" if kind == "cube" else f"Use larger tiles, or join tasks with {merge}"
        return Cause("too many tasks", counted, f"{how}, until each core has one or two.")
    if length < SHORT_CYCLES and len(tasks) <= cores and len(graph.batches) == 1:
        return Cause("a small call", counted, "Its time is mostly fixed costs, which no tiling removes.")
    if len(tasks) < _MOSTLY * cores:
        how = "Use smaller cube tiles" if kind == "cube" else "Use smaller blocks, or merge fewer tiles"
        return Cause("too few tasks", counted, f"{how}, until each core has a task.")
    if cores < len(tasks) < 1.5 * cores:
        evidence = f"{counted}, so the second round is mostly empty"
        return Cause("an uneven last round", evidence, f"Size the blocks so that there are {cores} tasks.")
    if chained:
        return waiting
    return Cause("unclear", counted, "The task graph shows no cause. See each core's pipes with --timeline.")


def _to_shorten(chain: _Chain) -> str:
    if chain.iterations > 2 or chain.iterations == chain.tasks:
        return "Take fewer steps: larger blocks in a loop that carries state, or one loop in place of several."
    if chain.cubes:
        return "Cube and vector steps cannot share a task, so only more independent work in the launch fills the gaps."
    return "Make them one task, with sg_set_scope=1 at the top of the loop's body."


def _cycles_a_core(tasks: list[Task], kind: str) -> float:
    return sum(task.end - task.start for task in tasks if task.cores == kind) / core_count(kind)


def _iterations(batch: Batch) -> int:
    return len({task.iteration for task in batch.values() if task.cores})


def _longest_chain(batch: Batch) -> _Chain:
    """As long as it would take with a free core for every task."""
    chains: dict[int, _Chain] = {}
    for number in last_first(batch):
        task = batch[number]
        after = max(task.successors, key=chains.__getitem__, default=None)
        rest = _Chain() if after is None else chains[after]
        step = 1 if after is None else batch[after].iteration - task.iteration
        reuses = step >= FEWEST_ITERATIONS and after is not None and batch[after].origin.loop == task.origin.loop
        cycles = HANDOVER_CYCLES + task.end - task.start
        chains[number] = _Chain(
            *map(operator.add, rest, (cycles, bool(task.cores), bool(step), task.cores == "cube", reuses))
        )
    return max(chains.values())


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _us(cycles: float) -> str:
    return f"{cycles / chip.CYCLES_PER_US:,.1f} µs"
