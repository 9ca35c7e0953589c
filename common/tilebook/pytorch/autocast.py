"""Under autocast, the operators take the mixtures of dtypes that PyTorch's own take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.contract.operator import Autocast
from tilebook.environment.torch_private import in_autocast

Rule = Callable[[Sequence[Any]], Sequence[Any]]


def lowered(values: Sequence[Any]) -> Sequence[Any]:
    """The floating-point tensors in autocast's dtype, where it is on for the first one's device."""
    if not _is_on(values[0]):
        return values
    return _cast(values, torch.get_autocast_dtype(values[0].device.type))


def _lowered_if_mixed(values: Sequence[Any]) -> Sequence[Any]:
    return lowered(values) if len(_dtypes(values)) > 1 else values


def _widest(values: Sequence[Any]) -> Sequence[Any]:
    dtypes = _dtypes(values)
    return _cast(values, functools.reduce(torch.promote_types, dtypes)) if _is_on(values[0]) and dtypes else values


def _weight_in_fp32(values: Sequence[Any]) -> Sequence[Any]:
    """These kernels take an fp32 weight beside any input."""
    is_mixed = _is_on(values[0]) and len(_dtypes(values)) > 1
    return (values[0], *_cast(values[1:], torch.float32)) if is_mixed else values


def _in_fp32(values: Sequence[Any]) -> Sequence[Any]:
    return _cast(values, torch.float32) if _is_on(values[0]) else values


RULES: dict[Autocast | None, Rule] = {
    "lower": lowered,
    "lower_if_mixed": _lowered_if_mixed,
    "widest": _widest,
    "fp32_weights": _weight_in_fp32,
    "fp32": _in_fp32,
}


def _is_on(first: Any) -> bool:
    if not (in_autocast() and isinstance(first, Tensor)):
        return False
    return first.device.type != "meta" and torch.is_autocast_enabled(first.device.type)


def _is_cast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _dtypes(values: Sequence[Any]) -> list[torch.dtype]:
    return list({value.dtype: None for value in values if _is_cast(value)})


def _cast(values: Sequence[Any], dtype: torch.dtype) -> Sequence[Any]:
    return [value.to(dtype) if _is_cast(value) else value for value in values]
