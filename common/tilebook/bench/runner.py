"""Checks one case, times it in the run mode's own way, and gives its row."""

import pkgutil

import torch

from tilebook.bench import table
from tilebook.bench.measurement import Measurement, Timer, Work
from tilebook.check import runner
from tilebook.check.selection import Chosen
from tilebook.errors import KernelError, SetupError
from tilebook.report import Row
from tilebook.runtime import call

# By name, since the CUDA path must work without pypto.
_TIMERS = {"sim": "tilebook.bench.ascend:CostModel", "npu": "tilebook.bench.ascend:Npu", "cuda": f"{__name__}:Gpu"}


def timer_for(mode: str) -> type[Timer]:
    return pkgutil.resolve_name(_TIMERS[mode])


class Gpu(Timer):
    checked_in = "cuda"

    def measure(self, work: Work, checked: Row) -> Measurement:
        from tilebook.bench import cuda  # imports Triton

        return cuda.measure(work.operator, work.arguments)


def benchmark(chosen: Chosen, timer: Timer, device: torch.device) -> Row:
    work = _work(chosen, device)
    row = runner.check(*chosen, timer.checked_in, device)
    if not row["passed"]:
        return row
    try:
        return row | table.figures(timer.measure(work, row), work, timer.modelled)
    except KernelError as error:  # such as a kernel that passes in emu, and does not compile
        return row | {"passed": False, "problem": str(error)}


def _work(chosen: Chosen, device: torch.device) -> Work:
    operator, arguments = chosen.operator, runner.arguments_for(*chosen, device)
    outputs = call.allocate(operator, arguments)
    if not any(output.numel() for output in outputs):
        raise SetupError("An empty shape launches nothing, so there is nothing to time. Give a larger --shape.")
    return Work(
        operator, arguments, operator.bytes_moved(arguments, outputs), operator.flops(**operator.named(arguments))
    )
