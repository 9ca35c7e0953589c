"""The emu mode: a kernel's own source, run eagerly on the host."""

import contextlib
from typing import Any

import torch

from tilebook import emu
from tilebook.ascend import private
from tilebook.runtime.pypto_backend import PyptoBackend


class Emu(PyptoBackend):
    name = rehearsal = "emu"

    def prepare(self) -> tuple[torch.device, str]:
        private.require_supported_version()
        return torch.device("cpu"), "the kernel's source run eagerly on the host; not compiled, no chip"

    def scope(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        return private.intercept(emu.run_kernel)


BACKEND = Emu()
