"""The emu mode: a PyPTO kernel's own source, run eagerly on CPU tensors, with its faults named by line."""

import importlib
from typing import TYPE_CHECKING, Any

from tilebook import moved

if TYPE_CHECKING:
    from tilebook.emu.faults import KernelFault, KernelWarning
    from tilebook.emu.host import run_kernel

__all__ = ["KernelFault", "KernelWarning", "run_kernel"]


def __getattr__(name: str) -> Any:
    """These import pypto, which the stand-in NPU does without."""
    if name not in __all__:
        return moved.names_from(__name__)(name)
    return getattr(importlib.import_module(f"{__name__}.{'faults' if name.startswith('Kernel') else 'host'}"), name)
