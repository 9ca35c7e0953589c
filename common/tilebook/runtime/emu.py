"""The emu mode: a kernel's own source, run eagerly on the host."""

import contextlib
import functools
from typing import Any

import torch

from tilebook import emu
from tilebook.ascend import private
from tilebook.emu.policy import Audience
from tilebook.environment import versions
from tilebook.runtime.pypto_backend import PyptoBackend


class Emu(PyptoBackend):
    name = rehearsal = "emu"

    def prepare(self) -> tuple[torch.device, str]:
        versions.require_tried()
        return torch.device("cpu"), "the kernel's source run eagerly on the host; not compiled, no chip"

    def scope(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        audience = Audience.PROGRAM if self.serves_programs else Audience.CHECK
        return private.intercept(functools.partial(emu.run_kernel, audience=audience))


BACKEND = Emu()
