"""What a run mode is."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from tilebook.contract.operator import Arguments, Launch, Operator


class Backend(abc.ABC):
    name: str
    cuda = False  # whether it runs a sample's Triton files, not its PyPTO ones
    # The mode in which a check tries further tilings at no cost in compiles, if there is one.
    rehearsal: str | None = None
    fragile = False  # whether a case that fails can end its process, or spoil it for the cases that follow

    @abc.abstractmethod
    def prepare(self) -> tuple[torch.device, str]:
        """Check that the mode can run here, and return its device and a line that says what computes the values."""

    @abc.abstractmethod
    def launch(self, operator: Operator, kernel: Launch, place: torch.Tensor, values: Sequence[Any]) -> None:
        """Call `kernel(*values)`, a sample's launch function, on the current stream of `place`'s device."""

    @abc.abstractmethod
    def kernels_off(self) -> contextlib.AbstractContextManager[list[Any]]:
        """In this block no kernel runs. Gives a list that grows by one for each that would have."""

    def for_programs(self) -> "Backend":
        """The backend that serves `tilebook.ops`, where a check gets this one."""
        return self

    def compiles(self, skipped: list[Any]) -> int | None:
        """How many kernels an Ascend chip would compile for the calls that `kernels_off` has listed."""
        return None

    def device_count(self) -> int:
        """How many devices the mode can use, found without opening any. 0 if it runs on the host."""
        return 0

    def build(self) -> None:  # noqa: B027 (most modes have nothing to build)
        """Make what all processes in this mode share, so that none of them pays for it."""

    def is_spoiled(self) -> bool:
        """Whether a failure has left this process unable to run another case."""
        return False

    def synchronize(self, device: torch.device) -> None:  # noqa: B027 (most modes have nothing to wait for)
        """Wait for the work that has been launched, and raise its faults."""

    def for_reference(self, value: Any) -> Any:
        """An argument or a finished output, where PyTorch can compute with it in fp64."""
        return value

    def notes(self) -> contextlib.AbstractContextManager[set[str]]:
        """Collects what a reader of the block's results should know about how they were made."""
        return contextlib.nullcontext(set())

    def measure(self, operator: Operator, arguments: Arguments, at_length: bool) -> dict[str, Any]:
        """The keys that give a checked row its speed. What takes seconds is found only `at_length`."""
        return {}
