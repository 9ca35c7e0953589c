"""Tensors on the stand-in NPU. PyTorch hands each of their operators to `torch.npu.run`."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of `function`, without the seconds that it takes to import the compiler."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not disabled and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return call


class NpuTensor(torch.Tensor):
    host: torch.Tensor  # the values

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: torch.Tensor, index: int) -> "NpuTensor":
        with torch.inference_mode(host.is_inference()):  # a view must be of the same sort as its base
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                host.shape,
                host.stride(),
                host.storage_offset(),
                dtype=host.dtype,
                device=torch.device("npu", index),
            )
        self.host = host
        return self

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":  # a library's operator has a kernel of its own, which must see the npu tensors
            own, shared = torch._C.DispatchKey.PrivateUse1, torch._C.DispatchKey.CompositeExplicitAutograd
            return op._op_dk(own if op.has_kernel_for_dispatch_key(own) else shared, *args, **kwargs)
        # Where autograd is off, `to` and its like arrive whole, with a device among the positional arguments.
        if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        return dispatch(op, *args, **kwargs)

    def follow_host(self) -> None:
        """Take on the shape that an operator such as `resize_` or `t_` gave the values."""
        host = self.host
        if (self.shape, self.stride(), self.storage_offset()) != (host.shape, host.stride(), host.storage_offset()):
            self.data = NpuTensor(host, self.device.index)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.host = other.host

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{repr(self.host)[:-1]}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else format(str(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "NpuTensor":
        twin = NpuTensor(copy.deepcopy(self.host, memo), self.device.index).requires_grad_(self.requires_grad)
        vars(twin).update({**vars(self), "host": twin.host})  # type: ignore[attr-defined]  # a Parameter's mark
        return twin  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved tensor loads on the CPU, with or without tilebook."""
        return self.host.__reduce_ex__(protocol)


@untraced
def dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.npu.run(op, args, kwargs)  # type: ignore[attr-defined]


def register_factories() -> list[torch.library.Library]:
    """A factory has no tensor to dispatch on, so PyTorch finds it by its device. The result must be kept alive."""
    every, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(dispatch, "PrivateUse1")
    # torch.tensor(..., device="npu") copies with __torch_dispatch__ switched off.
    named.impl(
        "_copy_from", lambda source, target, _=False: dispatch(aten.copy_.default, target, source), "PrivateUse1"
    )
    # torch.load would ask the device for an allocator, and crash for want of one. A low number goes first.
    torch.serialization.register_package(0, lambda storage: None, _loaded)
    return [every, named]


def _loaded(storage: Any, location: str) -> Any:
    if not location.startswith("npu"):
        return None
    device = torch.device("npu", torch.npu.index_of(location))  # type: ignore[attr-defined]
    shell: Any = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    shell.host = storage
    return shell
