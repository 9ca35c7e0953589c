"""Argument checks for specs. Each error names the argument, what was expected and what came."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from tilebook.contract.dtypes import FLOATS, dtype_name
from tilebook.errors import ArgumentError, ArgumentTypeError, DimensionError, DtypeError


def require_dtype(name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise DtypeError(f"{name}: expected a dtype among {', '.join(map(dtype_name, allowed))}, got {dtype}")


def _require_dense_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise ArgumentError(f"{name}: expected a dense tensor, got layout {value.layout}; call .to_dense()")


def require_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    _require_dense_tensor(name, value)
    require_dtype(name, value.dtype, dtypes)


def require_like(
    name: str, value: Any, other: torch.Tensor, shape: Sequence[int] | None = None, *, or_fp32: bool = False
) -> None:
    """`value` is a tensor with the device and dtype of the operator's first input, and with `shape` if given.

    `or_fp32` lets a weight stay in fp32 beside a 16-bit input, as it does under autocast.
    """
    _require_dense_tensor(name, value)
    if value.device != other.device:
        raise ArgumentError(f"{name}: expected the input's device {other.device}, got {value.device}; move it with .to")
    if value.dtype != other.dtype and not (or_fp32 and value.dtype == torch.float32 and other.element_size() == 2):
        raise DtypeError(f"{name}: expected the input's dtype {other.dtype}, got {value.dtype}; cast it with .to")
    if shape is not None and tuple(value.shape) != tuple(shape):
        raise ArgumentError(f"{name}: expected shape {list(shape)}, got {list(value.shape)}")


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def require_int(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise ArgumentTypeError(f"{name}: expected an int, got {type(value).__name__} {value!r}")


def require_number(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
        raise ArgumentTypeError(f"{name}: expected a real number, got {type(value).__name__} {value!r}")


def require_dim(name: str, dim: Any, tensor: torch.Tensor) -> None:
    require_int(name, dim)
    rank = max(tensor.dim(), 1)
    if not -rank <= dim < rank:
        raise DimensionError(f"{name}: expected {-rank} to {rank - 1} for shape {list(tensor.shape)}, got {dim}")
