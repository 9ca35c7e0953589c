"""Tensors on the fake NPU. Like real ones, they hold no fp64 and do not mix with tensors of another device."""

import os

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torch_npu import npu

aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._to_copy.default)


class NpuTensor(torch.Tensor):
    host: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, index):
        if host.dtype == torch.float64:
            raise RuntimeError("The NPU has no fp64.")
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=f"npu:{index}"
        )
        self.host = host
        return self

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.namespace != "aten":  # a library's op has a kernel of its own, which must see the npu tensors
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        # Below autograd, `to` arrives whole, with its device among the positional arguments.
        if op.overloadpacket is aten.to:
            return op.decompose(*args, **(kwargs or {}))
        return _run_on_host(op, *args, **(kwargs or {}))


def _run_on_host(op, *args, **kwargs):
    npu.init()
    if op.overloadpacket.__name__ == os.environ.get("FAKE_NPU_LACKS"):
        raise RuntimeError(f"call aclnn{op.overloadpacket.__name__} failed, detail: not implemented for this dtype")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1 and op not in _COPIES and "index" not in op.name():
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found {devices}")
    source = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    target = kwargs.get("device") or (args[0].device if op is aten.copy_.default else source)
    if source and (target.type == "cpu" or op is aten._local_scalar_dense.default):
        npu.record("read", device=source.index, finished=source.index not in npu.busy)
    if target.type == "npu" and "device" in kwargs:
        kwargs["device"] = torch.device("cpu")

    wrappers = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, NpuTensor)}
    args, kwargs = tree_map(lambda value: value.host if isinstance(value, NpuTensor) else value, (args, kwargs))
    result = op(*args, **kwargs)

    def wrap(value):
        if not isinstance(value, torch.Tensor) or target.type != "npu":
            return value
        return wrappers[id(value)] if id(value) in wrappers else NpuTensor(value, npu.index_of(target))

    return tree_map(wrap, result)


# A factory has no tensor to dispatch on, so it is found by its device.
_library = torch.library.Library("aten", "IMPL")
for _op in aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.linspace.default:
    _library.impl(_op, lambda *args, _op=_op, **kwargs: _run_on_host(_op, *args, **kwargs), "PrivateUse1")
# torch.tensor(..., device="npu") copies with __torch_dispatch__ switched off.
_library.impl(
    "_copy_from", lambda source, target, _=False: _run_on_host(aten.copy_.default, target, source), "PrivateUse1"
)
