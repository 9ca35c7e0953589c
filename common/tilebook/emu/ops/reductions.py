"""Operations along an axis: reductions, scans and sorts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilebook.emu.faults import fault
from tilebook.emu.ops.base import constants, operation, spread
from tilebook.emu.state import warn
from tilebook.emu.tile import Junk, Tile

_EMPTY = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}  # the result for no elements


def reduced_shape(x: Tile, axes: Sequence[int], keepdim: bool) -> list[int]:
    axes = [range(x.dim)[axis] for axis in axes]
    return [1 if axis in axes else n for axis, n in enumerate(x.static) if keepdim or axis not in axes] or [1]


def junk_along(x: Tile, axes: Sequence[int], result: torch.Tensor, keepdim: bool = True) -> Junk | None:
    return spread([x], lambda mask: mask.any(tuple(axes), keepdim).expand(result.shape))


def _reduce(name: str, x: Tile, dim: int, keepdim: bool = False) -> Tile:
    _check_limits(name, x)
    data = x.data
    if not data.shape[dim]:
        data = data.sum(dim, keepdim=True).float().fill_(_EMPTY[name]).to(data.dtype)
    data = torch.atleast_1d(getattr(torch, name)(data, dim, keepdim).to(data.dtype))
    return Tile(data, reduced_shape(x, [dim], keepdim), junk_along(x, [dim], data, keepdim))


def _check_limits(name: str, x: Tile) -> None:
    if x.dim == 1:
        warn("reduce-rank", "reducing a 1-D tensor overruns the heap of PyPTO's compiler.", "reshape it to [1, n].")
    if name == "sum" and x.data.dtype == torch.float16:
        warn("sum-dtype", "the chip keeps this sum's partial results in fp16, unlike emu.", "cast to fp32 first.")


for _name in _EMPTY:
    operation(_name)(functools.partial(_reduce, _name))


@operation("var")
def variance(x: Tile, dim: Any = None, correction: float = 1, keepdim: bool = False) -> Tile:
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.dim))
    values = x.data.float()
    squares = (values - values.mean(axes, keepdim=True)).square().sum(axes, keepdim)
    count = math.prod(x.static[axis] for axis in axes)
    if any(x.data.shape[axis] != x.static[axis] for axis in axes):
        problem = f"pypto.var needs whole axes, but only {list(x.data.shape)} of {list(x.static)} is valid."
        raise fault("padding", problem, "work the variance out from two sums.")
    data = torch.atleast_1d(squares / max(count - correction, 0)).to(x.data.dtype)
    return Tile(data, reduced_shape(x, axes, keepdim), junk_along(x, axes, data, keepdim))


def scan(formula: Callable[..., torch.Tensor], x: Tile, dim: int) -> Tile:
    return Tile(formula(x.data, dim), x.static, spread([x], lambda mask: mask.cumsum(dim) > 0))


operation("cumsum")(functools.partial(scan, torch.cumsum))


@operation("argsort")
def argsort(x: Tile, dim: int | None = None, descending: bool = False) -> Tile:
    dim = -1 if dim is None else dim
    order = x.data.argsort(dim=dim, descending=descending, stable=True).int()
    return Tile(order, x.static, junk_along(x, [dim], order))


@operation("topk")
def topk(x: Tile, k: int, dim: int | None = None, largest: bool = True, algo: Any = None) -> list[Tile]:
    """`algo`, of later releases, changes no value."""
    dim, static = -1 if dim is None else dim, list(x.static)
    if not 0 < k <= static[dim]:
        raise ValueError(f"k is {k}, but the axis has {static[dim]} elements")
    static[dim], k = constants([k])[0], min(k, x.data.shape[dim])
    values, order = (part.narrow(dim, 0, k) for part in x.data.sort(dim=dim, descending=largest, stable=True))
    return [Tile(part, static, junk_along(x, [dim], part)) for part in (values, order.int())]


def _sort_runs(x: Tile, values: torch.Tensor, indices: torch.Tensor, run: int, width: int) -> Tile:
    """Sort each `run` of values downward, and lay every value out beside its index."""
    order = values.argsort(dim=-1, descending=True, stable=True)
    order = order.gather(-1, (order // run).argsort(dim=-1, stable=True))
    pairs = torch.stack([values.gather(-1, order), indices.gather(-1, order)], -1).flatten(-2)
    return Tile(pairs, (*x.static[:-1], width), junk_along(x, [-1], pairs))


@operation("sort32")
def sort32(x: Tile, index: int | None = None) -> Tile:
    """Beside each value lie the bits of its index, an integer."""
    indices = torch.arange(x.data.shape[-1], device="cpu").add(index or 0)
    indices = indices.to(getattr(torch, f"int{8 * x.data.itemsize}")).view(x.data.dtype)
    return _sort_runs(x, x.data, indices.expand_as(x.data), 32, 2 * x.static[-1])


@operation("mrgsort")
def mrgsort(x: Tile, mergesize: int) -> Tile:
    """Merges runs of `mergesize` pairs until one is left."""
    return _sort_runs(x, x.data[..., ::2], x.data[..., 1::2], x.static[-1], x.static[-1])
