"""The places where `tilebook.hosting` adds to emu. It replaces these names for the length of a block."""

from collections.abc import Mapping
from typing import Any

import torch

from tilebook.emu.releases import CANN_9_1

builtins: Mapping[str, Any] = {}  # what a kernel's own body sees in place of Python's


def note_later(feature: str, release: str = CANN_9_1) -> None:
    """The kernel has used something that only a later release of PyPTO has."""


def needs_later_release() -> bool:
    """Whether the script has shown that it is written for another release of PyPTO than the installed one."""
    return False


def is_filled(tensor: torch.Tensor) -> bool:
    """Whether the caller is known to have given the tensor values, as torch.empty does not."""
    return False
