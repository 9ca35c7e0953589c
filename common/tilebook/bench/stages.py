"""A launch's tasks, grouped by where they stand in the kernel's source, and when each group ran."""

import ast
import collections
import dataclasses
import functools
import linecache
import re
from collections.abc import Iterable
from pathlib import Path

from tilebook.ascend.costmodel import Launch
from tilebook.ascend.private import pypto
from tilebook.ascend.taskgraph import Line, Origin, Task
from tilebook.tiling import chip

MOST_STAGES = 12  # with more than these, stages are joined, at last into whole loops
_LIBRARIES = Path(__file__).parents[1], Path(pypto.__file__).parent


@dataclasses.dataclass
class Stage:
    name: str
    tasks: list[Task]

    @property
    def cores(self) -> str:
        return " and ".join(sorted({task.cores for task in self.tasks}))


def of(launch: Launch) -> list[Stage]:
    """In the order in which they start. Tasks of one loop that run the same lines on the same cores are a stage. The
    steps of an iteration stay apart, since a helper's lines are the same for each of its calls."""
    tasks = sorted(launch.graph.tasks, key=lambda task: task.start)
    place = functools.cache(lambda origin: _place(origin.lines, launch))
    for detail in 4, 3, 1:
        groups = collections.defaultdict(list)
        for task in tasks:
            groups[(task.origin.loop, task.cores, place(task.origin), task.step)[:detail]].append(task)
        if len(groups) <= MOST_STAGES:
            break
    return [Stage(_name({task.origin for task in group}, launch), group) for group in groups.values()]


def shares(stages: list[Stage]) -> list[float]:
    """The cycles that fall to each stage, which add up to the end of the last task. A moment is split among the tasks
    that run in it, and one in which none runs goes to the task that starts next."""
    edges = sorted(
        (time, step, index)
        for index, stage in enumerate(stages)
        for task in stage.tasks
        for time, step in ((task.start, 1), (task.end, -1))
    )
    cycles, running, before = [0.0] * len(stages), [0] * len(stages), 0
    for time, step, index in edges:
        if total := sum(running):
            cycles = [each + (time - before) * count / total for each, count in zip(cycles, running, strict=True)]
        else:
            cycles[index] += time - before
        running[index] += step
        before = time
    return cycles


def occupancy(stage: Stage, cycles: int, slices: int) -> list[float]:
    """For each slice of the launch, the share of the cores of its kind that run the stage's tasks."""
    width = cycles / slices
    busy = {kind: [0.0] * slices for kind in ("vector", "cube")}
    for task in stage.tasks:
        for index in range(int(task.start / width), min(int(task.end / width) + 1, slices)):
            overlap = min(task.end, (index + 1) * width) - max(task.start, index * width)
            busy[task.cores][index] += overlap / width / core_count(task.cores)
    return [max(pair) for pair in zip(*busy.values(), strict=True)]


def core_count(kind: str) -> int:
    return chip.current().cube_cores if kind == "cube" else chip.current().vector_cores


def _name(origins: set[Origin], launch: Launch) -> str:
    loop = next(iter(origins)).loop
    place = _place((line for origin in origins for line in origin.lines), launch)
    unnamed = re.fullmatch(r"(default_)?loop_\d+", loop)
    return (place or "copies") if unnamed else f"{loop}: {place or 'copies'}"


def _place(lines: Iterable[Line], launch: Launch) -> str:
    """Such as `ffn.py:42-43`, or `rotate, rope.py:17-20`. It is the kernel's own lines if there are any, and otherwise
    those of the helper that has the most."""
    by_function = collections.defaultdict(list)
    for line in sorted(set(lines)):
        if not any(Path(line.file).is_relative_to(library) for library in _LIBRARIES):
            by_function[line.file, _function_at(line)].append(line.number)
    if not by_function:
        return ""
    own = launch.file, launch.kernel
    file, function = own if own in by_function else max(by_function, key=lambda key: len(by_function[key]))
    first, last = by_function[file, function][0], by_function[file, function][-1]
    helper = f"{function}, " if function and (file, function) != own else ""
    return f"{helper}{Path(file).name}:{first}" + f"-{last}" * (last > first)


def _function_at(line: Line) -> str:
    functions = _functions("".join(linecache.getlines(line.file)))
    around = [node for node in functions if node.lineno <= line.number <= (node.end_lineno or 0)]
    return max(around, key=lambda node: node.lineno).name if around else ""


@functools.cache
def _functions(source: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
