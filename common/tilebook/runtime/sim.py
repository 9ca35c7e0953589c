"""The sim mode: PyPTO's compiler, scheduler and cost model on the host, and its device code on the software chip."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from tilebook.ascend import private
from tilebook.ascend.compiler import KernelCall
from tilebook.contract.operator import Arguments, Operator
from tilebook.emu.host import simulate
from tilebook.environment import versions
from tilebook.environment.host_compiler import require_compiler
from tilebook.errors import KernelError
from tilebook.runtime import call
from tilebook.runtime.estimate import estimate
from tilebook.runtime.pypto_backend import PyptoBackend
from tilebook.softchip import launch as softchip

_notes: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("sim_notes", default=None)


class Sim(PyptoBackend):
    name, rehearsal = "sim", "emu"

    def prepare(self) -> tuple[torch.device, str]:
        version = versions.require_tried()
        require_compiler()
        return torch.device("cpu"), f"PyPTO {version.name}'s device code on a software chip; no NPU"

    def build(self) -> None:
        softchip.prepare()

    def scope(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        return private.intercept(_simulate)

    @contextlib.contextmanager
    def notes(self) -> Iterator[set[str]]:
        found: set[str] = set()
        token = _notes.set(found)
        try:
            yield found
        finally:
            _notes.reset(token)

    def measure(self, operator: Operator, arguments: Arguments, at_length: bool) -> dict[str, Any]:
        if not at_length:
            return {}
        try:
            found = estimate(operator, arguments)
            return {"cycles": found.modelled.cycles, "estimate_us": found.microseconds}
        except KernelError as error:  # the kernel has compiled and passed, so this is the model's own failure
            _note(f"warning: no modelled time: {error} [cost model]")
            return {}


BACKEND = Sim()


def kernel_calls(operator: Operator, arguments: Arguments) -> list[KernelCall]:
    """The kernel calls that an operator would make. None of them is run."""
    with BACKEND.kernels_off() as skipped:
        call.call(operator, arguments, BACKEND.name)
    return [KernelCall(*each) for each in skipped]


def _note(text: str) -> None:
    if (found := _notes.get()) is not None:
        found.add(text)


def _simulate(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for note in simulate(KernelCall(kernel, args, kwargs)):
        _note(note)
