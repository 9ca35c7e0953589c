"""Most CPUs have no instructions for 16-bit matmuls, and PyTorch's then take minutes at a model's sizes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.bmm.default, _aten.addmm.default, _aten.baddbmm.default}
_NARROW = torch.float16, torch.bfloat16
_LARGE = 2**18  # elements


class _InFp32(TorchDispatchMode):
    """PyTorch's own also adds up in fp32, and rounds once."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS and args[0].dtype in _NARROW and all(each.dtype == args[0].dtype for each in args):
            return op(*(each.float() for each in args), **(kwargs or {})).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


def quick_for(arguments: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    is_slow = any(each.is_cpu and each.dtype in _NARROW and each.numel() > _LARGE for each in tensors)
    return _InFp32() if is_slow else contextlib.nullcontext()
