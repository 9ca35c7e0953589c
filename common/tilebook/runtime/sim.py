"""The sim mode: PyPTO's compiler, interpreter and cost model, on the host."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from tilebook import emu
from tilebook.ascend import interpreter, private, sim
from tilebook.ascend.compiler import KernelCall, compiled
from tilebook.contract.operator import Arguments, Operator
from tilebook.errors import KernelError
from tilebook.runtime import call
from tilebook.runtime.estimate import estimate
from tilebook.runtime.pypto_backend import PyptoBackend

TOO_BIG_NOTE = "compiled by PyPTO; values from emu"

_notes: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("sim_notes", default=None)
_compiled: set[tuple[Any, ...]] = set()


class Sim(PyptoBackend):
    name, rehearsal = "sim", "emu"

    def prepare(self) -> tuple[torch.device, str]:
        private.require_supported_version()
        interpreter.require_compiler()
        return torch.device("cpu"), f"PyPTO {private.version()}'s compiler and interpreter on the host; no chip"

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
            _note(f"warning: no modelled time: {error}")
            return {}


BACKEND = Sim()


def kernel_calls(operator: Operator, arguments: Arguments) -> list[KernelCall]:
    """The kernel calls that an operator would make. None of them is run."""
    with BACKEND.kernels_off() as skipped:
        call.call(operator, arguments, BACKEND.name)
    return [KernelCall(*each, emulator=emu.run_kernel) for each in skipped]


def _note(text: str) -> None:
    if (found := _notes.get()) is not None:
        found.add(text)


def _simulate(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    launch = KernelCall(kernel, args, kwargs, emu.run_kernel)
    is_new = launch.key() not in _compiled
    if sim.fits_interpreter(launch):
        sim.run(launch, all_passes=is_new)
    else:
        if is_new:
            with compiled(launch):
                pass
        emu.run_kernel(kernel, args, kwargs)
        _note(TOO_BIG_NOTE)
    _compiled.add(launch.key())
