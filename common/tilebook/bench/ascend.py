"""Benchmarks of the PyPTO kernels: estimated on the host, or measured on an NPU."""

import dataclasses
from typing import Any

import torch

from tilebook.ascend import costmodel, npu
from tilebook.bench import idle, stages
from tilebook.bench.measurement import Measurement, Timer, Work
from tilebook.check.table import label
from tilebook.errors import KernelError
from tilebook.report import Row
from tilebook.runtime import call, record
from tilebook.runtime.emu import BACKEND as EMU
from tilebook.runtime.estimate import LAUNCH_US, Estimate, Times, estimate
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip, choice

# The example tiles make a task of every few hundred elements, so past this size they are modelled only on request.
EXAMPLE_BYTES = 2**21
SLICES = 40  # of a launch's time, in a stage's timeline


def roofline(work: Work, on_cube: bool, gbps: float, cores: chip.Chip) -> tuple[str, float]:
    """The larger of the time to move the bytes and the time to do the arithmetic, in µs, with its name."""
    memory = work.least_bytes / (gbps * 1e3)
    peak = chip.CUBE_FLOPS_PER_CYCLE if on_cube else chip.VECTOR_FLOPS_PER_CYCLE
    if on_cube and getattr(work.arguments[0], "dtype", None) == torch.int8:
        peak *= 2
    arithmetic = work.flops / (peak * cores.cube_cores / chip.CUBE_CORES) / chip.CYCLES_PER_US
    return ("memory", memory) if memory >= arithmetic else ("cube" if on_cube else "vector", arithmetic)


class Npu(Timer):
    checked_in = "npu"  # which times every case that passes

    def measure(self, work: Work, checked: Row) -> Measurement:
        limit = roofline(work, work.flops > 10 * work.least_bytes, self.gbps, npu.chip_of(npu.device()))
        details = {
            "assumed_gbps": self.gbps,
            "workspace_bytes": allocated_by(work, "npu", torch.get_device_module("npu")),
        }
        return Measurement(checked["time_us"], checked["peers_us"], *limit, details)


class CostModel(Timer):
    checked_in, modelled = "emu", True  # the cost model compiles the kernel anyway

    def measure(self, work: Work, checked: Row) -> Measurement:
        with choice.observed() as requests:
            kernel_calls(work.operator, work.arguments)
        found = estimate(work.operator, work.arguments, self.gbps, timeline=bool(self.trace))
        modelled, usage = found.modelled, found.modelled.usage
        example = _example_cycles(work, requests) if self.example_tiles or work.least_bytes <= EXAMPLE_BYTES else None
        details = {
            "estimate_us": found.microseconds,
            "estimate_bound_by": found.bound_by,
            "traffic_ratio": found.traffic_bytes / work.least_bytes,
            "spills": sum(launch.spills for launch in modelled.launches),
            "buffer_bytes": max((launch.buffer_bytes for launch in modelled.launches), default=0),
            "workspace_bytes": _own_tensors(work) + max(launch.workspace_bytes for launch in modelled.launches),
            "cores_us": sum(times.cores for times in found.launch_times),
            "memory_us": sum(times.memory for times in found.launch_times) + found.copied_bytes / (self.gbps * 1e3),
            "batches": sum(len(launch.graph.batches) for launch in modelled.launches),
            "idle": _why_idle(found),
            "per_launch": list(map(_launch_figures, modelled.launches, found.launch_times)),
            "traffic_bytes": found.traffic_bytes,
            "copied_bytes": found.copied_bytes,
            "launches": len(modelled.launches),
            "launch_us": LAUNCH_US,
            "vector_cores": chip.current().vector_cores,
            "cycles": modelled.cycles,
            "tasks": modelled.tasks,
            "pipes": usage,
            "bound_by": max(usage, key=usage.__getitem__, default=None),
            "example_cycles": example,
            "assumed_gbps": self.gbps,
            "below_memory_floor": modelled.microseconds < work.least_bytes / (self.gbps * 1e3),
            "tilings": [{"from": request.origin, **dataclasses.asdict(request.tiling)} for request in requests],
        }
        if self.timeline or self.trace:
            self._draw(modelled, label(checked))
        peers = {"example tiles": example / chip.CYCLES_PER_US} if example else {}
        limit = roofline(work, "cube" in usage, self.gbps, chip.current())
        return Measurement(modelled.microseconds, peers, *limit, details)

    def _draw(self, modelled: costmodel.Modelled, title: str) -> None:
        from tilebook.bench import timeline  # matplotlib is slow to import

        if self.timeline:
            timeline.save_picture(modelled, self.timeline, title)
        if self.trace:
            timeline.save_trace(modelled, self.trace)


def _launch_figures(launch: costmodel.Launch, times: Times) -> Row:
    found = stages.of(launch)
    end = max((task.end for task in launch.graph.tasks), default=0)
    return {
        "kernel": launch.kernel,
        "cores_us": times.cores,
        "memory_us": times.memory,
        "tasks": len(launch.graph.tasks),
        "batches": len(launch.graph.batches),
        "workspace_bytes": launch.workspace_bytes,
        "spill_warning": launch.spill_warning,
        "stages": [
            {
                "name": stage.name,
                "cores": stage.cores,
                "tasks": len(stage.tasks),
                "us": cycles / chip.CYCLES_PER_US,
                "occupancy": [round(share, 3) for share in stages.occupancy(stage, end, SLICES)],
            }
            for stage, cycles in zip(found, stages.shares(found), strict=True)
        ],
    }


def _why_idle(found: Estimate) -> Row | None:
    """The cause in the longest launch that memory does not bound."""
    if found.bound_by != "idle cores":
        return None
    pairs = zip(found.modelled.launches, found.launch_times, strict=True)
    launch = max((launch for launch, times in pairs if times.cores > times.memory), key=lambda each: each.work_cycles)
    name, evidence, advice = idle.cause(launch.graph)
    return {"kernel": launch.kernel, "cause": name, "evidence": evidence, "advice": advice}


def allocated_by(work: Work, mode: str, allocator: Any) -> int | None:
    """A call's peak beside its inputs and outputs. PyPTO takes its workspace from PyTorch, so that is counted too."""
    if not hasattr(allocator, "max_memory_allocated"):
        return None
    outputs = call.allocate(work.operator, work.arguments)
    allocator.reset_peak_memory_stats()
    before = allocator.memory_allocated()
    call.launch(work.operator, outputs, work.arguments, mode)
    return allocator.max_memory_allocated() - before


def _own_tensors(work: Work) -> int:
    """The most bytes that the launch function holds at once in tensors that it makes."""
    with EMU.kernels_off(), record.track() as calls:
        call.call(work.operator, work.arguments, EMU.name)
    return calls[-1].workspace_bytes


def _example_cycles(work: Work, requests: list[choice.Request]) -> int | None:
    examples = {r.tunable: r.space.example for r in requests if r.space.example}
    if not examples:
        return None
    try:
        with choice.forced(examples):
            return costmodel.model(kernel_calls(work.operator, work.arguments)).cycles
    except KernelError:  # their graph can outgrow the limits on time and memory
        return None
