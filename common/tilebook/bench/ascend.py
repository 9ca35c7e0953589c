"""Benchmarks of the PyPTO kernels in the cost model."""

import dataclasses

from tilebook.ascend import costmodel
from tilebook.ascend.worker import Worker
from tilebook.bench.measurement import Measurement
from tilebook.contract.operator import Arguments, Operator
from tilebook.errors import KernelError
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip, choice

# The example tiles make graphs of many thousand tasks; past this time their figure is left out.
EXAMPLE_SECONDS = 60.0


def roofline(traffic: int, flops: int, on_cube: bool, bandwidth_gbps: float) -> tuple[str, float]:
    """The larger of the time to move the bytes and the time to do the arithmetic, in µs, with its name."""
    memory = traffic / (bandwidth_gbps * 1e3)
    arithmetic = flops / (chip.CUBE_FLOPS_PER_CYCLE if on_cube else chip.VECTOR_FLOPS_PER_CYCLE) / chip.CYCLES_PER_US
    return ("memory", memory) if memory >= arithmetic else ("cube" if on_cube else "vector", arithmetic)


def model(
    operator: Operator, arguments: Arguments, traffic: int, flops: int, bandwidth_gbps: float
) -> tuple[Measurement, costmodel.Modelled]:
    with choice.observed() as requests:
        calls = kernel_calls(operator, arguments)
    with Worker(lambda: _example_cycles(operator, arguments, requests), EXAMPLE_SECONDS) as rival:
        modelled = costmodel.model(calls, timeline=True)
        try:
            example = rival.result()
        except KernelError:
            example = None
    usage = modelled.usage
    limit, limit_us = roofline(traffic, flops, "cube" in usage, bandwidth_gbps)
    details = {
        "cycles": modelled.cycles,
        "tasks": modelled.tasks,
        "pipes": usage,
        "bound_by": max(usage, key=usage.__getitem__, default=None),
        "example_cycles": example,
        "assumed_gbps": bandwidth_gbps,
        "below_memory_floor": modelled.microseconds < traffic / (bandwidth_gbps * 1e3),
        "tilings": [{"from": request.origin, **dataclasses.asdict(request.tiling)} for request in requests],
    }
    peers = {"example tiles": example / chip.CYCLES_PER_US} if example else {}
    return Measurement(modelled.microseconds, peers, limit, limit_us, details), modelled


def _example_cycles(operator: Operator, arguments: Arguments, requests: list[choice.Request]) -> int | None:
    examples = {r.tunable: r.space.example for r in requests if r.space.example}
    if not examples:
        return None
    with choice.forced(examples):
        return costmodel.model(kernel_calls(operator, arguments)).cycles
