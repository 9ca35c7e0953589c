"""Allocating a spec's outputs."""

import torch


def output_like(x: torch.Tensor) -> torch.Tensor:
    """Use this in `infer` for torch.empty_like. It keeps x's memory order, except on an NPU, where it is contiguous.

    torch_npu's own empty_like inherits a private format, and most of its releases drop the strides. The fake tensors
    of torch.compile do neither, so compiled code would expect another layout than it gets.
    """
    return x.new_empty(x.shape) if x.device.type == "npu" else torch.empty_like(x)
