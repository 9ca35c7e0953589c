"""Serves "npu" tensors under `tilebook run`, where no chip is behind them."""

import contextlib
from typing import Any

import torch

from tilebook.runtime.pypto_backend import PyptoBackend


class StandIn(PyptoBackend):
    name = "standin"

    def prepare(self) -> tuple[torch.device, str]:
        return torch.device("npu", 0), "the stand-in NPU of `tilebook run`; no chip"

    def scope(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """`tilebook run` has taken over every kernel call already, in the mode that it was given."""
        return contextlib.nullcontext()


BACKEND = StandIn()
