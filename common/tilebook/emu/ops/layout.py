"""Operations that move elements about without changing them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilebook.emu.alias import Alias
from tilebook.emu.ops.base import constants, fitted, mask_of, misuse, operation, read, spread
from tilebook.emu.ops.elementwise import require_one_axis
from tilebook.emu.ops.views import valid_extent
from tilebook.emu.scalar import Scalar, value_of
from tilebook.emu.state import warn
from tilebook.emu.tile import Tile

_PAD_VALUES = (0, math.inf, -math.inf)
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}  # gathermask's start and step


def rearranged(x: Tile, how: Callable[[torch.Tensor], torch.Tensor]) -> Tile:
    static = x.static if x.data.shape != x.static else None
    return Tile(how(x.data), static and how(torch.empty(static, device="meta")).shape, spread([x], how))


operation("clone")(lambda x: Tile(x.data, x.static, x.junk))
operation("transpose")(lambda x, dim0, dim1: rearranged(x, lambda data: data.transpose(dim0, dim1)))
operation("unsqueeze")(lambda x, dim: rearranged(x, lambda data: data.unsqueeze(dim)))
operation("triu")(lambda x, diagonal=0: rearranged(x, lambda data: data.triu(value_of(diagonal))))
operation("tril")(lambda x, diagonal=0: rearranged(x, lambda data: data.tril(value_of(diagonal))))


@operation("gathermask")
def gathermask(x: Tile, pattern_mode: int) -> Tile:
    if pattern_mode not in _PATTERNS or x.static[-1] % _PATTERNS[pattern_mode][1]:
        raise ValueError(f"there is no pattern {pattern_mode} for a last axis of {x.static[-1]}")
    start, step = _PATTERNS[pattern_mode]
    return rearranged(x, lambda data: data[..., start : data.shape[-1] // step * step : step])


@operation("reshape", reads_all=False)
def reshape(x: Tile, shape: Sequence[Any], *, valid_shape: Any = None, inplace: bool = False) -> Tile:
    sizes = [value_of(n) for n in shape] if inplace else constants(shape)
    result: Tile
    if inplace and (x.home is not None or x.is_written or x.blank) and x.data.shape == x.static:
        result, x.used = Alias(x, sizes), True
    else:
        read(x)
        fix = "pass `valid_shape=` to reshape, and leave the axis with the tail as it is."
        whole = fitted(x, x.static, "reshape takes all", fix)
        result = Tile(whole.data.reshape(sizes), None, spread([whole], lambda mask: mask.reshape(sizes)))
        if valid_shape and not inplace:
            result = fitted(result, valid_extent(valid_shape, result.static), "", "")
    result.reshaped_in_place = inplace
    result.dynamic = [axis for axis, n in enumerate(shape) if isinstance(n, Scalar) and n.strict]
    return result


@operation("expand_clone")
def expand_clone(x: Tile, shape: Sequence[int], *, valid_shape: Any = None) -> Tile:
    shape = constants(shape)
    if len(shape) != x.dim or any(n not in (1, size) for n, size in zip(x.static, shape, strict=True)):
        raise misuse(f"a tensor of shape {list(x.static)} cannot be expanded to {shape}.")
    require_one_axis(x, shape)
    valid = valid_extent(valid_shape, shape)
    needed = [v if n == size else 1 for n, size, v in zip(x.static, shape, valid, strict=True)]
    x = fitted(x, needed, "expand_clone takes", "pass it `valid_shape=`.", narrowable=True)
    return Tile(x.data.expand(valid), shape, spread([x], lambda mask: mask.expand(valid)))


@operation("concat")
def concat(tiles: Sequence[Tile], dim: int = 0) -> Tile:
    if len({tile.data.dtype for tile in tiles}) > 1:
        raise misuse("pypto.concat takes one dtype.", "convert the others with pypto.cast.")
    fix = "fill each tail with pypto.fillpad first, or assemble the parts one by one."
    whole = [fitted(tile, tile.static, "concat takes all", fix) for tile in tiles]
    return Tile(
        torch.cat([tile.data for tile in whole], dim), None, spread(whole, lambda *masks: torch.cat(masks, dim))
    )


def _padded(x: Tile, static: Sequence[int], valid: Sequence[int], mode: str, value: float) -> Tile:
    if mode != "constant":
        raise ValueError(f"the only mode is 'constant', not {mode!r}")
    value = float(value)
    if value not in _PAD_VALUES:
        problem = f"the chip pads only with 0, inf and -inf. For {value} it writes the dtype's limit of that sign."
        warn("pad-value", problem, "pad with 0 and add the value, or choose elements with pypto.where.")
    if value and not (math.isinf(value) and x.data.is_floating_point()):
        limits = (torch.finfo if x.data.is_floating_point() else torch.iinfo)(x.data.dtype)
        value = limits.max if value > 0 else limits.min
    if x.data.shape == tuple(valid):
        return Tile(x.data, static, x.junk)
    inner = tuple(map(slice, x.data.shape))
    result = Tile(x.data.new_full(tuple(valid), value), static)
    result.data[inner] = x.data
    if x.junk:
        mask = mask_of(result)
        mask[inner] = x.junk.mask
        result.junk = x.junk.at(mask)
    return result


@operation("pad")
def pad(x: Tile, amounts: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tile:
    amounts = constants(amounts)
    if len(amounts) not in (2, 4) or any(amounts[::2]) or min(amounts) < 0:
        raise ValueError(f"only the right and bottom of the last two axes can be padded, not {amounts}")
    static, valid = list(x.static), list(x.data.shape)
    for axis, amount in enumerate(amounts[1::2], 1):
        static[-axis] += amount
        valid[-axis] += amount
    return _padded(x, static, valid, mode, value)


@operation("fillpad")
def fillpad(x: Tile, mode: str = "constant", value: float = 0.0) -> Tile:
    if float(value) not in _PAD_VALUES:
        raise misuse(f"fillpad takes only 0, inf or -inf, not {value}.", "choose elements with pypto.where.")
    return _padded(x, x.static, x.static, mode, value)
