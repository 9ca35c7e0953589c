"""Runs an operator's Triton kernel, and says where."""

from collections.abc import Callable, Sequence

import torch

from tilebook.core import catalog
from tilebook.core.contract import Arguments, Operator
from tilebook.core.device_id import device_id
from tilebook.core.layout import current_gpu
from tilebook.cuda.toolchain import INTERPRETED, triton
from tilebook.errors import SetupError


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


def launch(
    operator: Operator, kernel: Callable[..., None] | None, outputs: Sequence[torch.Tensor], arguments: Arguments
) -> None:
    """Triton launches on the current device's current stream, so make the outputs' device the current one."""
    kernel = kernel or catalog.launcher(operator, cuda=True)
    index = outputs[0].get_device()
    if index < 0 and not INTERPRETED:
        raise SetupError(f"{operator.name}: Triton takes CUDA tensors. Move them, or set TRITON_INTERPRET=1.")
    if index < 0 or index == current_gpu():
        kernel(*outputs, *arguments)
    else:
        with torch.cuda.device(index):
            kernel(*outputs, *arguments)
