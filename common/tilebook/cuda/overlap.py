"""Lets a kernel start while the one before it finishes (programmatic dependent launch, Hopper and later).

A kernel launched with `launch_pdl=True` may run early. Until it has called wait_for_previous_kernel it must write
nothing, and read nothing that the kernels just before it write.
"""

import torch

from tilebook.cuda.launch import gpu
from tilebook.cuda.toolchain import INTERPRETED, tl, triton


def can_overlap(device: torch.device) -> bool:
    return gpu(device).capability >= (9, 0)


@triton.jit
def let_next_kernel_start(ENABLED: tl.constexpr) -> None:
    if ENABLED and not INTERPRETED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(ENABLED: tl.constexpr) -> None:
    if ENABLED and not INTERPRETED:
        tl.extra.cuda.gdc_wait()
