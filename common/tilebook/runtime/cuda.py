"""The cuda mode: a sample's Triton kernels, on a GPU or under Triton's interpreter."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilebook.contract.operator import Launch, Operator
from tilebook.cuda import launch
from tilebook.cuda.toolchain import INTERPRETED, private, triton
from tilebook.environment.devices import device_id
from tilebook.environment.torch_private import current_gpu
from tilebook.errors import SetupError
from tilebook.runtime.backend import Backend


def device() -> torch.device:
    """The GPU that TILE_FWK_DEVICE_ID names, or the CPU under Triton's interpreter."""
    index = device_id()
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause, fix = (
            ("PyTorch sees no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES")
            if torch.version.cuda
            else (f"PyTorch {torch.__version__} was built without CUDA", "Install a CUDA build")
        )
        raise SetupError(f"{cause}. {fix}, or set TRITON_INTERPRET=1 to run the kernels on the CPU, slowly.")
    count = torch.cuda.device_count()
    if index >= count:
        raise SetupError(f"TILE_FWK_DEVICE_ID is {index}, but PyTorch sees {count} GPU(s). Use 0 to {count - 1}.")
    return torch.device("cuda", index)


def describe() -> str:
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    if INTERPRETED:
        return f"Triton's interpreter on the CPU, no GPU ({versions})"
    return f"{torch.cuda.get_device_name(device())} ({versions})"


class Cuda(Backend):
    name, cuda = "cuda", True

    def prepare(self) -> tuple[torch.device, str]:
        return device(), describe()

    def device_count(self) -> int:
        return 0 if INTERPRETED else torch.cuda.device_count()

    def launch(self, operator: Operator, kernel: Launch, place: torch.Tensor, values: Sequence[Any]) -> None:
        """Triton launches on the current device's current stream, so make the tensors' device the current one."""
        index = place.get_device()
        if index < 0 and not INTERPRETED:
            raise SetupError(f"{operator.name}: Triton takes CUDA tensors. Move them, or set TRITON_INTERPRET=1.")
        if index < 0 or index == current_gpu():
            kernel(*values)
        else:
            with torch.cuda.device(index):
                kernel(*values)

    @contextlib.contextmanager
    def kernels_off(self) -> Iterator[list[Any]]:
        """For the whole process, so that a real launch looks up no context."""
        skipped: list[Any] = []
        before, launch.Launch.through_triton = launch.Launch.through_triton, True
        try:
            with private.launches_replaced(lambda kernel, *_, **__: skipped.append(kernel)):
                yield skipped
        finally:
            launch.Launch.through_triton = before


BACKEND = Cuda()
