"""The emu mode: a PyPTO kernel's own source, run eagerly on CPU tensors, with its faults named by line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilebook.emu.faults import KernelFault, KernelWarning
    from tilebook.emu.host import host_kernels, run_kernel

__all__ = ["KernelFault", "KernelWarning", "host_kernels", "run_kernel"]


def __getattr__(name: str) -> Any:
    """These import pypto, which `emu.standin` does without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'faults' if name.startswith('Kernel') else 'host'}"), name)
