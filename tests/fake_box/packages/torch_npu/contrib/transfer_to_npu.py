"""Importing this makes a program written for a GPU run on the NPU, and makes its tensors claim to be on a GPU."""

import functools

import torch


def _on_npu(value):
    return str(value).replace("cuda", "npu") if isinstance(value, str | torch.device) else value


def _redirected(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(_on_npu, args), **{name: _on_npu(value) for name, value in kwargs.items()})

    return call


for name in "is_available", "device_count", "current_device", "set_device", "current_stream", "synchronize":
    setattr(torch.cuda, name, _redirected(getattr(torch.npu, name)))
for name in "empty", "empty_strided", "zeros", "ones", "full", "randn", "arange", "tensor":
    setattr(torch, name, _redirected(getattr(torch, name)))
torch.Tensor.to = _redirected(torch.Tensor.to)
torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
torch.nn.Module.cuda = torch.nn.Module.npu
