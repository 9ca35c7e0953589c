"""The emu mode: a PyPTO kernel's own source, run eagerly on CPU tensors, with its faults named by line."""

from tilebook.emu.faults import KernelFault, KernelWarning
from tilebook.emu.host import host_kernels, run_kernel

__all__ = ["KernelFault", "KernelWarning", "host_kernels", "run_kernel"]
