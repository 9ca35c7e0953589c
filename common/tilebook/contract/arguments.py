"""Argument checks for specs. Each error names the argument, what was expected and what came."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from tilebook.contract.dtypes import FLOATS, dtype_name
from tilebook.errors import ArgumentError, ArgumentTypeError, DimensionError, DtypeError, KernelFault, Site


class OutOfRangeError(ArgumentError, KernelFault, IndexError):
    """A tensor holds an index that the kernel would follow out of bounds. Callers may catch it as that fault."""

    kind, site = "bounds", Site("<arguments>", 0)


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


def require_int(name: str, value: Any, held_by: torch.dtype | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise ArgumentTypeError(f"{name}: expected an int, got {type(value).__name__} {value!r}")
    number: Any = value  # int() would fix a symbolic one
    if held_by and not torch.iinfo(held_by).min <= number <= torch.iinfo(held_by).max:
        raise ArgumentError(f"{name}: expected an int that {held_by} holds, got {value}")


def require_number(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
        raise ArgumentTypeError(f"{name}: expected a real number, got {type(value).__name__} {value!r}")


def require_not_negative(name: str, value: Any) -> None:
    require_number(name, value)
    if not value >= 0:  # true of NaN too
        raise ArgumentError(f"{name}: expected a number that is not negative, got {value}")


def require_indices(name: str, indices: torch.Tensor, size: int, used: torch.Tensor | bool = True) -> None:
    """For `check_values`: wherever `used` is true, the index is from 0 to `size` - 1."""
    if len(outside := (((indices < 0) | (indices.long() >= size)) & used).nonzero()):
        place = outside[0].tolist()
        found = int(indices[tuple(place)])
        raise OutOfRangeError(f"{name}{place or ''}: expected at least 0 and less than {size}, got {found}")


def require_dim(name: str, dim: Any, tensor: torch.Tensor) -> None:
    require_int(name, dim)
    rank = max(tensor.dim(), 1)
    if not -rank <= dim < rank:
        raise DimensionError(f"{name}: expected {-rank} to {rank - 1} for shape {list(tensor.shape)}, got {dim}")
