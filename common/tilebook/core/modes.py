"""The run modes: which is the default, and the device that each computes on."""

import glob
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

MODES = ("npu", "sim", "emu", "cuda")


def default_mode() -> str:
    """`npu` on what looks like an NPU box, even a broken one: dropping to the host would make a smoke test lie."""
    return "npu" if os.environ.get("ASCEND_HOME_PATH") or glob.glob("/dev/davinci*") else "sim"


def prepare(mode: str) -> tuple["torch.device", str]:
    """Check that `mode` can run here, and return its device and a line that says what computes the values."""
    from tilebook.environment import require_imports

    require_imports(mode)
    if mode == "cuda":
        from tilebook.cuda import backend

        return backend.device(), backend.describe()
    if mode == "npu":
        from tilebook.ascend import npu

        return npu.device(), npu.describe()

    import torch

    from tilebook.ascend import private

    private.require_supported_version()
    if mode == "sim":
        from tilebook.ascend import interpreter

        interpreter.require_compiler()
        return torch.device("cpu"), f"PyPTO {private.version()}'s compiler and interpreter on the host; no chip"
    return torch.device("cpu"), "the kernel's source run eagerly on the host; not compiled, no chip"
