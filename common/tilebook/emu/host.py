"""One kernel call on the host, in either mode."""

from typing import Any

from tilebook import moved
from tilebook.ascend import private, sim
from tilebook.ascend.compiler import KernelCall
from tilebook.emu import outputs, policy
from tilebook.emu.launch import launch

__getattr__ = moved.names_from(__name__)


def run_kernel(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run one call of a jit kernel on CPU tensors. A partly written output only warns: a later call may finish it."""
    written = launch(kernel, args, kwargs)
    if any(output.boxes is not None for output in written):
        ledger = outputs.Ledger()
        ledger.add(written)
        for problem, site in ledger.gaps():
            policy.emit_warning("unwritten", problem, outputs.FIX, site)


def simulate(call: KernelCall, emulate: private.Handler = run_kernel) -> list[str]:
    """Run one call in the sim mode, and return its notes. Padding that may reach an output is a fault there."""
    token = policy.fatal_kinds.set(("padding",))
    try:
        return sim.simulate(call, emulate)
    finally:
        policy.fatal_kinds.reset(token)
