"""Tensors made from nothing."""

import math
from typing import Any

import pypto
import torch

from tilebook.emu.call import this_call
from tilebook.emu.faults import here
from tilebook.emu.ops.base import constants, number_of, operation, rounded, stands_for
from tilebook.emu.ops.views import valid_extent
from tilebook.emu.scalar import Scalar, value_of
from tilebook.emu.state import warn
from tilebook.emu.tile import OPERATIONS, Junk, Tile, torch_dtype


@operation("tensor")
def declare(shape: Any = None, dtype: Any = None) -> Tile:
    shape = shape or ()
    data = torch.zeros([value_of(n) for n in shape], dtype=_or_fp32(dtype), device="cpu")
    cause = f"this reads elements that nothing wrote, of the tensor declared at {here()}"
    fix = "write all of it first, read only the written part, or make it with pypto.zeros or pypto.full."
    tile = Tile(data, None, Junk(torch.ones_like(data, dtype=torch.bool), "uninitialised", cause, fix, None))
    tile.blank, tile.shared, tile.declared_in = True, False, tile.graph
    tile.dynamic = [axis for axis, n in enumerate(shape) if isinstance(n, Scalar) and n.strict]
    return tile


@stands_for("Tensor.__init__")
def become_tile(tensor: Any, shape: Any = None, dtype: Any = None, name: str = "", format: Any = None) -> None:
    """pypto.tensor is a class, so the object exists before we are asked."""
    tensor.__class__ = Tile
    vars(tensor).update(vars(OPERATIONS["tensor"](shape, dtype)), name=name, format=format or Tile.format)
    if tensor.dynamic and not this_call().iteration.overshoot:
        this_call().symbolic.append((tensor, here()))


def _or_fp32(dtype: Any) -> torch.dtype:
    return torch.float32 if dtype is None else torch_dtype(dtype)


@operation("full")
def full(shape: Any, value: Any, dtype: Any, *, valid_shape: Any = None) -> Tile:
    number = value_of(value) if isinstance(value, pypto.SymbolicScalar) else number_of(value)
    # sigmoid passes its operand's own shape, which may be symbolic.
    shape = [value_of(n) for n in shape] if valid_shape else constants(shape)
    return Tile(rounded(number, _or_fp32(dtype)).expand(valid_extent(valid_shape, shape)), shape)


def _filled_with(value: int) -> Any:
    def filled(*size: Any, dtype: Any = None) -> Tile:
        return full(size[0] if isinstance(size[0], list | tuple) else size, value, dtype)

    return filled


operation("zeros")(_filled_with(0))
operation("ones")(_filled_with(1))


@operation("experimental.nop")
def nop(tiles: Any) -> Tile:
    """A token that only orders work. Nothing writes its one element."""
    return declare([1, 1], pypto.DT_INT32)


@operation("arange")
def arange(*args: Any) -> Tile:
    numbers = [number_of(arg) for arg in args]
    start, stop, step = {1: (0, *numbers, 1), 2: (*numbers, 1)}.get(len(numbers), numbers)
    count = math.ceil((stop - start) / step)
    if count < 1:
        raise ValueError(f"the range from {start} to {stop} by {step} is empty")
    if (step * 256) % 1:  # fp32 adds halves, quarters and their like exactly
        problem = f"the chip builds arange by repeated addition, so the error in a step of {step} accumulates."
        warn("arange-step", problem, "make whole numbers with arange, then scale them.")
    values = start + step * torch.arange(count, dtype=torch.float64, device="cpu")
    return Tile(values.to(torch.int32 if all(isinstance(n, int) for n in numbers) else torch.float32))
