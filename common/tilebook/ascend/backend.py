"""Decides what happens when a sample's launch function calls a PyPTO kernel."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from tilebook.ascend import private, sim
from tilebook.ascend.compiler import KernelCall, compiled
from tilebook.core import call
from tilebook.core.contract import Arguments, Operator

TOO_BIG_NOTE = "compiled by PyPTO; values from emu"

_notes: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("sim_notes", default=None)
_captured: contextvars.ContextVar[list[KernelCall]] = contextvars.ContextVar("captured_calls")
_compiled: set[tuple[Any, ...]] = set()


def scope(mode: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if mode == "npu":
        from tilebook.ascend import npu

        return npu.scope(device)
    return private.intercept({"sim": _simulate, "emu": _emulate, "capture": _capture}[mode])


def kernel_calls(operator: Operator, arguments: Arguments) -> list[KernelCall]:
    """The kernel calls that an operator would make. None of them is run."""
    token = _captured.set([])
    try:
        call.call(operator, arguments, "capture")
        return _captured.get()
    finally:
        _captured.reset(token)


@contextlib.contextmanager
def notes() -> Iterator[set[str]]:
    """Collects what a reader of the block's results should know about how they were made."""
    found: set[str] = set()
    token = _notes.set(found)
    try:
        yield found
    finally:
        _notes.reset(token)


def _capture(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _captured.get().append(KernelCall(kernel, args, kwargs))


def _emulate(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    from tilebook import emu

    emu.run_kernel(kernel, args, kwargs)


def _simulate(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    launch = KernelCall(kernel, args, kwargs)
    is_new = launch.key() not in _compiled
    if sim.fits_interpreter(launch):
        (sim.run_kernel if is_new else sim.interpret)(kernel, args, kwargs)
    else:
        if is_new:
            with compiled(launch):
                pass
        _emulate(kernel, args, kwargs)
        if (found := _notes.get()) is not None:
            found.add(TOO_BIG_NOTE)
    _compiled.add(launch.key())
