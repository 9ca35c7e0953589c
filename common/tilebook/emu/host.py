"""One kernel call on the host, in either mode."""

from typing import Any

from tilebook import moved
from tilebook.ascend import diagnosis, private
from tilebook.ascend.compiler import KernelCall
from tilebook.emu import outputs, policy
from tilebook.emu.launch import launch
from tilebook.errors import KernelError
from tilebook.softchip import launch as softchip

__getattr__ = moved.names_from(__name__)


def run_kernel(
    kernel: private.Kernel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    audience: policy.Audience = policy.Audience.CHECK,
) -> None:
    """Run one call of a jit kernel on CPU tensors. A partly written output only warns: a later call may finish it."""
    written = launch(kernel, args, kwargs, audience)
    if any(output.boxes is not None for output in written):
        ledger = outputs.Ledger()
        ledger.add(written)
        for problem, site in ledger.gaps():
            policy.emit_warning("unwritten", problem, outputs.FIX, site)


def simulate(call: KernelCall, emulate: private.Handler = run_kernel) -> list[str]:
    """Run one call in the sim mode, and return its warnings. The values and the verdict are the device code's.

    emu goes first, since it names a fault in the source's own terms. Padding that may reach an output is one here.
    """

    def look_for_faults() -> None:
        token = policy.fatal_kinds.set(("padding",))
        try:
            emulate(call.kernel, call.args, call.kwargs)
        except KernelError:
            raise
        except Exception:  # emu lacks an operation, or the kernel has a mistake that PyPTO will name
            pass
        finally:
            policy.fatal_kinds.reset(token)

    code = softchip.run(call, look_for_faults)
    return [f"warning: {diagnosis.spilling(call.code, code)} [spills]"] if code.spills else []
