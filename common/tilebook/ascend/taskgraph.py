"""The tasks of a modelled launch: where each comes from in the source, what it waits for, and when it ran."""

import collections
import csv
import dataclasses
import graphlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from tilebook.ascend.devicecode import unreadable
from tilebook.environment import versions

Graph = dict[str, Any]

_CORES = {"AIV": "vector", "AIC": "cube"}


class Line(NamedTuple):
    file: str
    number: int


class Origin(NamedTuple):
    loop: str  # the name of the innermost loop
    lines: frozenset[Line]  # of its operations, each in the innermost function that called PyPTO


@dataclasses.dataclass
class Task:
    origin: Origin
    iteration: int  # within its batch
    cores: str  # "vector" or "cube"; empty for a task that only joins the waits of others
    start: int
    end: int
    successors: list[int]
    step: int = 0  # how many tasks of its iteration must run, one after another, before it


Batch = dict[int, Task]


@dataclasses.dataclass
class TaskGraph:
    batches: list[Batch]  # each ends before the next starts
    has_barrier: bool  # whether some loop has `submit_before_loop`

    @property
    def tasks(self) -> list[Task]:
        return [task for batch in self.batches for task in batch.values() if task.cores]


class Listing(NamedTuple):
    """What PyPTO's compiler and scheduler wrote about a launch."""

    folder: Path
    rows: list[dict[Any, Any]]  # one for each task
    graphs: dict[str, Graph]  # by hash. A root graph is a loop's body, and each of its operations is a task.

    @classmethod
    def read(cls, output: Path) -> "Listing":
        if not (path := next(output.glob("*/dyn_topo.txt"), None)):
            raise unreadable("the list of tasks")
        with path.open() as lines:
            rows = list(csv.DictReader(lines, restkey="waiting"))
        functions = json.loads(path.with_name("program.json").read_text(errors="replace"))["functions"]
        return cls(path.parent, rows, {graph["hash"]: graph for graph in functions})


def read(listing: Listing, cores: list[dict[str, Any]]) -> TaskGraph:
    """`cores` is the cost model's record of what each core ran."""
    ran = {
        (task["seqNo"], task["taskId"]): (_CORES.get(core["coreType"], ""), task["execStart"], task["execEnd"])
        for core in cores
        for task in core["tasks"]
    }
    origins = {root: _origins(listing.graphs, root) for root in {row["rootHash"] for row in listing.rows}}
    batches: dict[int, Batch] = collections.defaultdict(dict)
    task_bits = versions.require_tried().task_bits
    for row in listing.rows:
        batch, number = int(row["seqNo"]), int(row["taskId"])
        origin = origins[row["rootHash"]][int(row["opmagic"])]
        successors = [int(each) for each in (row["successors"], *row.get("waiting", ())) if each]
        kind, start, end = ran.get((batch, number), ("", 0, 0))
        batches[batch][number] = Task(origin, number >> task_bits, kind, start, end, successors)
    for tasks in batches.values():
        for task in (tasks[number] for number in last_first(tasks)[::-1]):
            for after in (tasks[number] for number in task.successors):
                if after.iteration == task.iteration:
                    after.step = max(after.step, task.step + bool(task.cores))
    control = "".join(path.read_text(errors="replace") for path in listing.folder.glob("kernel_aicpu/controlFlow*.cpp"))
    if not control:
        raise unreadable("the kernel's loops")
    return TaskGraph(list(batches.values()), "LOOP_BARRIER" in control)


def last_first(batch: Batch) -> list[int]:
    """Each task comes after all that wait for it."""
    return list(graphlib.TopologicalSorter({number: task.successors for number, task in batch.items()}).static_order())


def _origins(graphs: dict[str, Graph], root_hash: str) -> dict[int, Origin]:
    """By the task's operation in the root. Tasks from different lines can share one graph, so the lines come from the
    loop's body as it was before it was cut into tasks."""
    root = graphs[root_hash]
    loop = re.sub(r"^TENSOR_|_Unroll\d+_PATH.*", "", root["rawname"])
    lines = collections.defaultdict(set)
    for body in graphs.values():
        if body.get("root_func_magic") == root["funcmagic"]:
            for operation in body["operations"]:
                if "line" in operation and not operation["opcode"].startswith("COPY_"):  # those have their reader's
                    lines[operation.get("subgraphid")].add(Line(operation["file"], operation["line"]))
    origins: dict[int, Origin] = collections.defaultdict(lambda: Origin(loop, frozenset()))
    origins.update({op["opmagic"]: Origin(loop, frozenset(lines[op["subgraphid"]])) for op in root["operations"]})
    return origins
