"""Checks one case, times it in the run mode's own way, and gives its row."""

import pkgutil

import torch

from tilebook.bench import table
from tilebook.bench.measurement import Measurement, Timer, Work
from tilebook.check import runner
from tilebook.check.selection import Chosen
from tilebook.contract.backward import Gradients
from tilebook.errors import KernelError, SetupError
from tilebook.report import Row
from tilebook.runtime import call

CANN_SOURCE = "cann-bench (tasks/metadata/910b2.json), measured on a 910B2"

# By name, since the CUDA path must work without pypto.
_TIMERS = {"sim": "tilebook.bench.ascend:CostModel", "npu": "tilebook.bench.ascend:Npu", "cuda": f"{__name__}:Gpu"}


def timer_for(mode: str) -> type[Timer]:
    return pkgutil.resolve_name(_TIMERS[mode])


class Gpu(Timer):
    checked_in = "cuda"

    def measure(self, work: Work, checked: Row) -> Measurement:
        from tilebook.bench import cuda  # imports Triton

        if not isinstance(work.operator, Gradients):
            return cuda.measure(work.operator, work.arguments)
        # The peers' backward passes cannot run alone, so both passes are timed together.
        forward = work.operator.forward
        return cuda.measure(forward, work.arguments[-len(forward.parameters) :], backward=True)


def benchmark(chosen: Chosen, timer: Timer, device: torch.device) -> Row:
    row = runner.check(*chosen, timer.checked_in, device, gradients=False)
    if not row["passed"]:
        return row
    work = _work(chosen, timer.checked_in, device)
    try:
        return row | table.figures(timer.measure(work, row), work, timer.modelled) | _cann_time(chosen)
    except KernelError as error:  # such as a kernel that passes in emu, and does not compile
        return row | {"passed": False, "problem": str(error)}


def _work(chosen: Chosen, mode: str, device: torch.device) -> Work:
    operator, arguments = chosen.operator, runner.arguments_for(*chosen, device, mode)
    outputs = call.allocate(operator, arguments)
    least_bytes = operator.bytes_moved(arguments, outputs)
    if not (least_bytes and any(t.numel() for t in (*outputs, *(arguments[i] for i in operator.changed_places)))):
        raise SetupError("An empty shape launches nothing, so there is nothing to time. Give a larger --shape.")
    return Work(operator, arguments, least_bytes, operator.flops(**operator.named(arguments)))


def _cann_time(chosen: Chosen) -> Row:
    """It was measured on the forward pass, in the case's first dtype."""
    operator, case, dtype = chosen
    if case.cann_us is None or operator.is_backward or dtype != case.dtypes[0]:
        return {}
    return {"cann_us": case.cann_us, "cann_source": CANN_SOURCE}
