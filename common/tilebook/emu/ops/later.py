"""The operations that later releases of PyPTO added for Atlas A2 and A3."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilebook.emu import hooks
from tilebook.emu.ops import base, elementwise, indexing, layout, memory, reductions, views
from tilebook.emu.ops.base import fitted, spread
from tilebook.emu.ops.elementwise import pointwise
from tilebook.emu.releases import CANN_9_1, INSTALLED, NAMES
from tilebook.emu.scalar import Scalar, combine
from tilebook.emu.tile import Tile, torch_dtype


def _operation(name: str, function: Callable[..., Any], reads_all: bool = True) -> None:
    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        hooks.note_later(f"pypto.{name}", NAMES[name])
        return function(*args, **kwargs)

    base.operation(name, reads_all=reads_all)(noted)


for _name in "erf erfc tanh sinh cosh tan asin acos atan asinh acosh atanh isnan".split():  # noqa: SIM905
    _operation(_name, functools.partial(elementwise.unary, getattr(torch, _name)))
_operation("atan2", functools.partial(elementwise.binary, "atan2", torch.atan2))
_operation("floor_div", functools.partial(elementwise.binary, "floor_div", torch.floor_divide))
_operation("permute", lambda input_tensor, dims: layout.rearranged(input_tensor, lambda data: data.permute(dims)))
_operation("index_add_ub", indexing.index_add)
_operation("index_add__ub", indexing.in_place(indexing.index_add))
_operation("cumprod", functools.partial(reductions.scan, torch.cumprod))


def _position(find: Callable[..., torch.Tensor], x: Tile, dim: int = -1, keepdim: bool = False) -> Tile:
    """Of equal values, the first."""
    data = torch.atleast_1d(find(x.data, dim, keepdim).int())
    return Tile(data, reductions.reduced_shape(x, [dim], keepdim), reductions.junk_along(x, [dim], data, keepdim))


def _axpy(y: Tile, x: Tile, alpha: float = 1.0) -> Tile:
    memory.move(y, pointwise(lambda total, term: (total.float() + alpha * term.float()).to(total.dtype), y, x))
    return y


def _along(axis: int, x: Tile, *vectors: Tile | None) -> list[Any]:
    """Scales and zero points have every axis of `x` but `axis`. One that is missing is 0."""
    return [
        0.0 if vector is None else vector if x.dim == 1 else layout.rearranged(vector, lambda v: v.unsqueeze(axis))
        for vector in vectors
    ]


def _quantize(x: Tile, scale: Tile, otype: Any, axis: int, zero_points: Tile | None = None) -> Tile:
    limits = torch.iinfo(dtype := torch_dtype(otype))

    def formula(values: torch.Tensor, factor: torch.Tensor, zero: Any) -> torch.Tensor:
        return (values * factor + zero).round().clamp(limits.min, limits.max).to(dtype)

    return pointwise(formula, x, *_along(axis, x, scale, zero_points))


def _dequantize(x: Tile, scale: Tile, otype: Any, axis: int, zero_points: Tile | None = None) -> Tile:
    def formula(values: torch.Tensor, factor: torch.Tensor, zero: Any) -> torch.Tensor:
        return ((values.float() - zero) * factor).to(torch_dtype(otype))

    return pointwise(formula, x, *_along(axis, x, scale, zero_points))


def _pack(x: Tile) -> Tile:
    whole = fitted(x, x.static, "pack takes all", "fill the tail with pypto.fillpad first.")
    return views.reinterpret(Tile(whole.data.flatten(), None, spread([whole], torch.flatten)), torch.uint8)


def _atomic_add(src: Tile, offsets: Sequence[Any], dst: Tile) -> None:
    """Sums commute, so iterations may meet here, and what they do not reach keeps its value."""
    base.read(src)
    before = views.view(dst, src.static, offsets, valid_shape=src.data.shape)
    memory.store(dst, elementwise.binary("atomic_add", torch.add, src, before), offsets, whole=True, may_race=True)
    dst.scattered = True


_operation("argmax", functools.partial(_position, torch.argmax))
_operation("argmin", functools.partial(_position, torch.argmin))
_operation("axpy_", _axpy)
_operation("quantize", _quantize)
_operation("dequantize", _dequantize)
_operation("pack", _pack)
_operation("unpack", lambda x, dtype: views.reinterpret(x, torch_dtype(dtype)))
_operation("atomic_add", _atomic_add, reads_all=False)


def _on_scalars(name: str, *args: Any, **kwargs: Any) -> Any:
    """In a kernel's own body, Python's min and max take two symbolic scalars."""
    builtin = getattr(builtins, name)
    if len(args) != 2 or kwargs or not any(isinstance(arg, Scalar) and arg.strict for arg in args):
        return builtin(*args, **kwargs)
    hooks.note_later(f"Python's {name} on symbolic scalars")
    return combine(builtin, *args)


BUILTINS = {name: functools.partial(_on_scalars, name) for name in ("min", "max")}
if INSTALLED == CANN_9_1:
    hooks.builtins = BUILTINS
