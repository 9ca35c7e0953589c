"""A stand-in for torch_npu: tensors that are on "npu:0" to PyTorch, while their values live on the host."""

from tilebook.hosting.standin.npu import Npu
from tilebook.hosting.standin.package import install, is_filled, stand_in, submit, why_unavailable
from tilebook.hosting.standin.tensor import NpuTensor

__all__ = ["Npu", "NpuTensor", "install", "is_filled", "stand_in", "submit", "why_unavailable"]
