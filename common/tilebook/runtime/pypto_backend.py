"""What the three modes that run a sample's PyPTO file share."""

import abc
import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilebook.ascend import cache_key, private
from tilebook.contract.operator import Launch, Operator
from tilebook.runtime.backend import Backend
from tilebook.tiling import choice

_skipped: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("skipped_kernel_calls", default=None)


class PyptoBackend(Backend):
    def __init__(self, serves_programs: bool = False) -> None:
        self.serves_programs = serves_programs

    def for_programs(self) -> Backend:
        return type(self)(serves_programs=True)

    @abc.abstractmethod
    def scope(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Decides what happens when a launch function calls a kernel."""

    def launch(self, operator: Operator, kernel: Launch, place: torch.Tensor, values: Sequence[Any]) -> None:
        skipped = _skipped.get()
        instead = contextlib.nullcontext() if skipped is None else private.intercept(lambda *call: skipped.append(call))
        with choice.launching(operator.name), self.scope(place.device), instead:
            kernel(*values)

    def compiles(self, skipped: list[Any]) -> int:
        return len({cache_key.key_of(*call) for call in skipped})

    @contextlib.contextmanager
    def kernels_off(self) -> Iterator[list[Any]]:
        """Each item is (kernel, args, kwargs)."""
        skipped: list[Any] = []
        token = _skipped.set(skipped)
        try:
            yield skipped
        finally:
            _skipped.reset(token)
