"""Allocates a tensor again, with as little host time as PyTorch allows: for a small call that time is all there is."""

from typing import NamedTuple

import torch

from tilebook.environment.torch_private import current_gpu, empty_on_current_gpu


class Layout(NamedTuple):
    """All that is needed to allocate an output again without asking the spec."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    pinned: bool
    gpu: int | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        pinned = tensor.device.type == "cpu" and tensor.is_pinned()
        gpu = tensor.device.index if tensor.device.type == "cuda" else None
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, pinned, gpu)

    def allocate(self) -> torch.Tensor:
        shape, stride, dtype, device, pinned, gpu = self
        if gpu is not None and gpu == current_gpu():
            return empty_on_current_gpu(shape, stride, dtype)
        if pinned:
            return torch.empty_strided(shape, stride, dtype=dtype, device=device, pin_memory=True)
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)  # each keyword costs time
