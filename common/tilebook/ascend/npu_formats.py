"""torch_npu keeps some tensors in private formats, such as a convolution's NC1HWC0. They look contiguous, and
`empty_like` inherits them, but PyPTO reads their memory as plain rows."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch

from tilebook.environment.imports import import_torch_npu

_ND = 2
_PLAIN = frozenset({0, 1, _ND, 30})  # NCHW, NHWC, ND and NCDHW

_torch_npu = functools.cache(import_torch_npu)


def call_plain(launch: Callable[..., Any], written: Container[int], *values: Any) -> None:
    """Call `launch(*values)` with a plain copy of each private tensor, and copy back those at the `written` places."""
    torch_npu = _torch_npu()
    plain = {
        place: torch_npu.npu_format_cast(value.detach().contiguous(), _ND)
        for place, value in enumerate(values)
        if isinstance(value, torch.Tensor)
        and value.device.type == "npu"
        and torch_npu.get_npu_format(value) not in _PLAIN
    }
    launch(*[plain.get(place, value) for place, value in enumerate(values)])
    for place, copy in plain.items():
        if place in written:
            values[place].copy_(copy)
