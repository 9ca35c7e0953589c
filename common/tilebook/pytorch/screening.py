"""Checks a call of torch.ops.tilebook.<name> for what the dispatcher would change or drop without a word."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilebook.contract.operator import Arguments, Operator
from tilebook.environment.torch_private import in_forward_mode
from tilebook.errors import UnsupportedError
from tilebook.pytorch import schema
from tilebook.pytorch.binding import binder

# The Python types that reach the spec as they were given. The dispatcher makes True of 0.125, and 1 of True.
_UNCHANGED: dict[str, set[type]] = {
    "bool": {bool, torch.SymBool},
    "SymInt": {int, torch.SymInt},
    "float": {int, float, torch.SymInt, torch.SymFloat},
    "Scalar": {int, float, torch.SymInt, torch.SymFloat},
    "str": {str},
    "ScalarType": {torch.dtype},
    "Layout": {torch.layout},
}


def screened(operator: Operator, has_gradients: bool) -> Callable[..., Any]:
    """Gives screen(op, *args, **kwargs), which calls `op` once the arguments have passed."""
    bind, types = binder(operator), schema.parameter_types(operator)
    usual = [
        (place, _UNCHANGED[kind.rstrip("?")] | ({type(None)} if "?" in kind else set()) | ({Tensor} if rest else set()))
        for place, (kind, *rest) in enumerate(types.values())
        if kind.rstrip("?") in _UNCHANGED
    ]

    def screen(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(args, kwargs)
        if operator.changes and torch.is_grad_enabled():
            refuse_gradients(operator, arguments)
        if has_gradients and in_forward_mode():
            _refuse_tangents(operator, arguments)
        odd = [place for place, kinds in usual if type(arguments[place]) not in kinds]
        if not odd or any(isinstance(value, torch.fx.Proxy) for value in arguments):
            return op(*args, **kwargs)
        operator.infer(**operator.named(arguments))
        return op(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})

    return screen


def refuse_gradients(operator: Operator, arguments: Arguments) -> None:
    for name, value in zip(operator.parameters, arguments, strict=True):
        if isinstance(value, Tensor) and value.requires_grad:
            raise UnsupportedError(
                f"{name}: {operator.name} writes in place and has no gradient. Use torch.no_grad(), or detach it."
            )


def _refuse_tangents(operator: Operator, arguments: Arguments) -> None:
    for name, value in operator.named(arguments).items():
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise UnsupportedError(f"{name}: {operator.name} has no forward-mode gradient. Use reverse mode.")


def _plain(value: Any) -> Any:
    """A schema's Scalar takes only Python's own numbers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
