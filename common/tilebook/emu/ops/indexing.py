"""Operations that find elements through a tensor of indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilebook.emu import unrolling
from tilebook.emu.call import this_call
from tilebook.emu.faults import fault
from tilebook.emu.ops.base import fitted, mask_of, number_of, operation, read, rounded, spread
from tilebook.emu.ops.memory import log_write, make_writable, move, require_clean
from tilebook.emu.scalar import Element
from tilebook.emu.tile import Tile
from tilebook.emu.writes import box_at

_PADDING_FIX = "give the source a valid shape that covers the indices."


def checked_indices(index: Tile, size: int, what: str = "index") -> torch.Tensor:
    """The indices, which the chip follows unchecked."""
    if index.data.is_floating_point():
        raise TypeError(f"indices must be integers, not {index.dtype.name}")
    values = index.data.long().masked_fill(index.junk.mask, 0) if index.junk else index.data.long()
    outside = ((values < 0) | (values >= size)).flatten().nonzero()
    if len(outside):
        value, given = int(values.flatten()[outside[0]]), _element_behind(index, int(outside[0]))
        problem = f"the {what} {value} is outside the range from 0 to {size - 1}."
        if given and given.value != value:  # the index counts within a tile, which means nothing to the caller
            problem = f"{given}, which is out of range."
        elif given:
            problem += f" {given}."
        raise fault("bounds", problem, f"keep every {what} in range; the chip does not check.")
    return values


def _element_behind(index: Tile, position: int) -> Element | None:
    """The element of an integer argument that the index at this position was worked out from, if that is plain."""
    flow = this_call().flow
    made_by = flow.before([index.origin])
    loads = [index.window] if index.window else [(a.tensor, a.box) for a in flow.accesses if a.operation in made_by]
    found = set()
    for argument, box in loads:
        block = argument.data[box]
        if not block.is_floating_point() and block.numel() == index.data.numel():
            place = tuple(
                side.start + int(n) for side, n in zip(box, np.unravel_index(position, block.shape), strict=True)
            )
            found.add(Element(argument.name, place, int(argument.data[place])))
    return found.pop() if len(found) == 1 else None


def whole_along(x: Tile, dim: int) -> Tile:
    valid = list(x.data.shape)
    valid[dim] = x.static[dim]
    return fitted(x, valid, "an index may reach all", _PADDING_FIX)


@operation("gather")
def gather(x: Tile, dim: int, index: Tile) -> Tile:
    at = checked_indices(index, x.static[dim])
    x = fitted(x, x.static, "an index may reach all", _PADDING_FIX)
    return Tile(x.data.gather(dim, at), index.static, spread([x, index], lambda a, b: a.gather(dim, at) | b))


@operation("index_select")
def index_select(x: Tile, dim: int, index: Tile) -> Tile:
    dim = range(x.dim)[dim]
    at: Any = (*[slice(None)] * dim, checked_indices(index, x.static[dim]))
    if at[-1].numel() and at[-1].max() >= x.data.shape[dim]:  # only then, as the padding may dwarf the tensor
        x = whole_along(x, dim)
    back = (..., *[None] * (x.dim - dim - 1))
    static = x.static[:dim] + index.static + x.static[dim + 1 :]
    return Tile(x.data[at], static, spread([x, index], lambda a, b: a[at] | b[back]))


@operation("one_hot")
def one_hot(index: Tile, num_classes: int) -> Tile:
    data = torch.nn.functional.one_hot(checked_indices(index, num_classes), num_classes)
    return Tile(data, (*index.static, num_classes), spread([index], lambda mask: mask[..., None].expand(data.shape)))


def _addresses(index: Tile, size: int) -> torch.Tensor:
    require_clean(index, "the address of a write")
    return checked_indices(index, size)


@operation("scatter")
def scatter(x: Tile, dim: int, index: Tile, source: Any, *, reduce: str | None = None) -> Tile:
    at = _addresses(index, x.data.shape[dim])
    if not isinstance(source, Tile):
        source = Tile(rounded(number_of(source), x.data.dtype).expand(at.shape))
    if reduce is None:
        data = x.data.scatter(dim, at, source.data)
        return Tile(data, x.static, spread([x, source], lambda a, b: a.scatter(dim, at, b)))
    data = x.data.scatter_reduce(dim, at, source.data, {"add": "sum", "multiply": "prod"}[reduce])
    return Tile(data, x.static, spread([x, source], lambda a, b: a.scatter_add(dim, at, b)))


@operation("index_add")
def index_add(x: Tile, dim: int, index: Tile, source: Tile, *, alpha: float = 1) -> Tile:
    at = _addresses(index, x.data.shape[dim])
    data = x.data.index_add(dim, at, source.data * rounded(alpha, x.data.dtype))
    return Tile(data, x.static, spread([x, source], lambda a, b: a.index_add(dim, at, b)))


def in_place(function: Callable[..., Tile]) -> Callable[..., Tile]:
    def update(x: Tile, dim: int, index: Tile, source: Any, **options: Any) -> Tile:
        move(x, function(x, dim, index, source, **options))
        return x

    return update


operation("scatter_")(in_place(scatter))
operation("index_add_")(in_place(index_add))


def _put(target: Tile, shape: Sequence[int], at: Sequence[torch.Tensor], values: Tile, accumulate: bool) -> None:
    """Update `target`, seen as `shape`, where it lies: a cache is too large to copy in every iteration."""
    if unrolling.outlives(target):
        return unrolling.report(f"scatters into {target.label}") if at[0].numel() else None
    if target.home is not None:
        require_clean(values, target.label)
    make_writable(target)
    target.scattered = True
    rows = (-1, *shape[len(at) :])
    target.data.view(shape).index_put_(tuple(at), values.data.reshape(rows), accumulate)
    if junk := values.junk or target.junk:
        target.junk = junk._replace(mask=mask_of(target))
        target.junk.mask.view(shape).index_put_(tuple(at), mask_of(values).reshape(rows), accumulate)
    log_write(target, box_at([0] * target.dim, target.static), whole=True)


@operation("index_put_", reads_all=False)
def index_put(target: Tile, indices: Sequence[Tile], values: Tile, accumulate: bool = False) -> None:
    for operand in (*indices, values):
        read(operand)
    at = [_addresses(index, size) for index, size in zip(indices, target.static, strict=False)]
    _put(target, target.static, at, values, accumulate)


@operation("scatter_update", reads_all=False)
def scatter_update(target: Tile, dim: int, index: Tile, source: Tile) -> Tile:
    if dim != -2 or target.dim not in (2, 4):
        raise ValueError("it takes dim=-2, and a tensor of 2 or 4 axes")
    read(index)
    read(source)
    width = target.static[-1]
    rows = torch.Size(target.static).numel() // width
    require_clean(index, "the address of a write")
    slots = index.data.flatten()
    if source.data.numel() > len(slots) * width:  # the index's valid shape decides which rows are written
        wanted = torch.arange(math.prod(index.static), device="cpu").view(index.static)
        wanted = wanted[tuple(map(slice, index.data.shape))].flatten()
        whole = fitted(source, source.static, "scatter_update takes", "give it a row for each valid index.")
        junk = spread([whole], lambda mask: mask.reshape(-1, width)[wanted])
        source = Tile(whole.data.reshape(-1, width)[wanted], None, junk)
    if not (kept := slots >= 0).all():  # the chip skips a negative slot, which is how a batch is padded
        junk = spread([source], lambda mask: mask.reshape(-1, width)[kept])
        slots, source = slots[kept], Tile(source.data.reshape(-1, width)[kept], None, junk)
    _put(target, (rows, width), [checked_indices(Tile(slots), rows)], source, False)
    return target
