"""bf16 arithmetic as the chip does it.

The vector unit has none, so PyPTO's compiler does it in fp32. Where one such operation feeds the next in a loop body,
it hands over the fp32 result, unrounded. A scalar stays fp32 too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilebook.emu.state import current
from tilebook.emu.tile import Tile

WIDENED = {
    *("add", "sub", "mul", "div", "maximum", "minimum", "clip", "fmod", "remainder", "copysign", "expand_exp_dif"),
    *("neg", "abs", "sign", "exp", "log", "sqrt", "rsqrt", "reciprocal", "relu", "lrelu", "prelu", "where"),
    *("sum", "prod", "amax", "amin"),
}


def in_fp32(function: Callable[..., Tile]) -> Callable[..., Tile]:
    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Tile:
        dtypes = {value.data.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tile)}
        if torch.bfloat16 not in dtypes or not dtypes <= {torch.bfloat16, torch.bool}:
            return function(*args, **kwargs)
        result = function(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})
        result.unrounded, result.data = result.data, result.data.bfloat16()
        return result

    return widened


def _wide(value: Any) -> Any:
    if not isinstance(value, Tile) or value.data.dtype != torch.bfloat16:
        return value
    data = value.unrounded if value.graph == current.run.graph else None
    wide = Tile(value.data.float() if data is None else data, value.static, value.junk)
    wide.name, wide.dynamic, wide.view_of, wide.is_widened = value.name, value.dynamic, value.view_of, True
    return wide
