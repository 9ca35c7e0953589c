"""When a call may pass the dispatcher by, which costs several times as much of the host's time as a launch does."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilebook.environment.torch_private import in_forward_mode, is_watched

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_VALUES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout})


def needs_dispatcher(arguments: Iterable[Any], counting_autograd: bool = True) -> bool:
    """Whether autograd, a tracer, a mode, a transform or a tensor subclass has a stake in this call."""
    if is_watched():
        return True
    records_gradients = counting_autograd and torch.is_grad_enabled()
    for value in arguments:
        kind = type(value)
        if kind in _PLAIN_TENSORS:
            # A negative view holds its values with the wrong sign, which the dispatcher resolves.
            if (records_gradients and value.requires_grad) or value.is_neg():
                return True
        elif kind not in _PLAIN_VALUES and isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.fx.Proxy):
            return True
    return in_forward_mode()
