"""Modelled time: runs PyPTO's cost model on an operator's kernels, and reads its report and its trace."""

import collections
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from tilebook.ascend import devicecode, diagnosis, taskgraph, transfers
from tilebook.ascend.compiler import Compiled, KernelCall, compiled
from tilebook.errors import KernelError
from tilebook.tiling import chip

# The report's name for each pipe, and ours. MTE_IN loads from memory, MTE_OUT stores, MTE1 feeds the cube from L1.
PIPES = {"MTE_IN": "load", "Vector": "vector", "MTE1": "l1", "Cube": "cube", "MTE_OUT": "store"}


@dataclasses.dataclass
class Launch:
    work_cycles: int  # to the end of its last pipe span; the report's total waits for the scheduler's next poll
    moved: collections.Counter[transfers.Transfer]
    spills: int
    buffer_bytes: int
    workspace_bytes: int = 0
    start: int = 0  # the cycles of the launches before it
    kernel: str = ""
    file: str = ""  # the kernel's
    graph: taskgraph.TaskGraph = dataclasses.field(default_factory=lambda: taskgraph.TaskGraph([], False))
    spill_warning: str | None = None


@dataclasses.dataclass
class Modelled:
    """One launch, or several that run one after another."""

    cycles: int = 0
    tasks: int = 0
    busy: dict[str, float] = dataclasses.field(default_factory=dict)  # each pipe's cycles, averaged over used cores
    spans: list[tuple[str, str, int, int]] = dataclasses.field(default_factory=list)  # core, pipe, start, end
    trace: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Perfetto events
    launches: list[Launch] = dataclasses.field(default_factory=list)

    @property
    def microseconds(self) -> float:
        return self.cycles / chip.CYCLES_PER_US

    @property
    def usage(self) -> dict[str, float]:
        """Each pipe's share of the time. Where cube cores work, loads and stores are theirs alone: the
        report averages them with those of the vector cores, which mostly wait."""
        busy = dict(self.busy)
        if cubes := {core for core, *_ in self.spans if core.startswith("cube")}:
            for pipe in "load", "store":
                spans = (end - start for core, name, start, end in self.spans if core in cubes and name == pipe)
                busy[pipe] = sum(spans) / len(cubes)
        return {pipe: cycles / self.cycles for pipe, cycles in busy.items() if cycles}


def model(calls: Sequence[KernelCall], *, timeline: bool = False, memory: int | None = None) -> Modelled:
    """On the cores of `chip.current()`. `timeline` keeps the whole trace, which can be large."""
    total = Modelled()
    for call in calls:
        with compiled(call, memory, lambda program: program.schedule(model=True)) as result:
            report = _read(call, result, "stat.report.txt")
            events = json.loads(_read(call, result, "pefetto.trace.json"))["traceEvents"]  # PyPTO's spelling
            code, listing = devicecode.read(result.folder), taskgraph.Listing.read(result.folder)
            graph = taskgraph.read(listing, json.loads(_read(call, result, "swim.json")))
        spans = _spans(events, total.cycles)
        moved = transfers.read(listing)
        if graph.tasks and not (spans and moved):
            raise devicecode.unreadable("what the tasks move" if spans else "the pipes' work")
        if listing.rows and code.instructions and not graph.tasks:
            raise devicecode.unreadable("when the tasks ran")
        work_cycles = max((end - total.cycles for *_, end in spans), default=0)
        total.launches.append(
            Launch(
                work_cycles,
                moved,
                code.spills,
                code.buffer_bytes,
                workspace_bytes=result.outcome,
                start=total.cycles,
                kernel=call.code.co_name,
                file=call.code.co_filename,
                graph=graph,
                spill_warning=diagnosis.spilling(call.code, code) if code.spills else None,
            )
        )
        total.spans += spans
        total.trace += events if timeline else []
        total.cycles += int(_figure(report, "Total Cycles"))
        total.tasks += int(_figure(report, "Total Submit Tasks"))
        for theirs, ours in PIPES.items():
            total.busy[ours] = total.busy.get(ours, 0.0) + _figure(report, f"Average {theirs} Usage")
    return total


def _read(call: KernelCall, result: Compiled, name: str) -> str:
    paths = list(result.folder.glob(f"*/CostModelSimulationOutput/_simulate.{name}"))
    if not paths:
        raise KernelError(f"{diagnosis.place(call.code)}: PyPTO's cost model wrote no {name}.")
    return paths[0].read_text()


def _figure(report: str, label: str) -> float:
    found = re.search(rf"^{label}\.*: *([\d.]+)", report, re.MULTILINE)
    if not found:
        raise KernelError(f"The cost model's report has no line {label!r}.")
    return float(found[1])


def _spans(events: list[dict[str, Any]], start: int) -> list[tuple[str, str, int, int]]:
    """Moves the events to `start`, and picks out the pipes' work. Each core is a process, and each pipe a thread."""
    pipes = {theirs.upper(): ours for theirs, ours in PIPES.items()} | {"VECTOR_ALU": "vector"}
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M" and "name" in e["args"]}
    spans = []
    for event in events:
        if "ts" in event:
            event["ts"] += start
        pipe = pipes.get(names.get((event.get("pid"), event.get("tid")), ""))
        if pipe and event["ph"] == "X" and event["name"] != "Pipe Init":
            core = names[event["pid"], None].replace("AIC_", "cube ").replace("AIV_", "vector ")
            spans.append((core, pipe, event["ts"], event["ts"] + event["dur"]))
    return spans
