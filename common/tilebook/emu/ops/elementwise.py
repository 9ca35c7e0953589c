"""Operations that make each element from the elements at the same place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pypto
import torch

from tilebook.emu import hooks
from tilebook.emu.ops.base import fitted, misuse, number_of, operation, rounded, spread
from tilebook.emu.ops.refused import refusal
from tilebook.emu.state import current, warn
from tilebook.emu.tile import Tile, torch_dtype
from tilebook.environment import versions

Formula = Callable[..., torch.Tensor]

_UNARY: dict[str, Formula] = {
    name: getattr(torch, name)
    for names in (
        "abs neg sign signbit relu ceil floor trunc isfinite logical_not bitwise_not",
        "exp exp2 expm1 log log2 log10 log1p sqrt reciprocal",
    )
    for name in names.split()
}
_UNARY["rsqrt"] = lambda x: x.float().rsqrt()  # the chip works in fp32
_UNARY["cbrt"] = lambda x: x.float().abs().pow(1 / 3).copysign(x)

_BINARY: dict[str, Formula] = {
    name: getattr(torch, name)
    for names in (
        "mul div fmod remainder hypot copysign maximum minimum gcd logical_and",
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
        "gt greater ge lt le eq ne",
    )
    for name in names.split()
}
_BINARY["ceil_div"] = lambda x, y: -torch.div(-x, y, rounding_mode="floor")
_BINARY["expand_exp_dif"] = lambda x, y: torch.exp(x - y)

_COMPARISONS = {"gt", "greater", "ge", "lt", "le", "eq", "ne"}
_NEED_FINITE_SCALARS = {"add", "sub", "mul", "div"}
_WIDER_FIX = (
    "give every operand the tail's valid_shape, or put the tail first. pypto.sigmoid drops it: write "
    "`x / (pypto.exp(-x) + 1)` for x * sigmoid(x)."
)


def pointwise(formula: Formula, *operands: Any, junk_formula: Formula | None = None) -> Tile:
    """Apply `formula` to tiles and 0-d torch tensors, after bringing the tiles to one valid shape."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    _check_static(tiles[0])
    static, valid = tiles[0].static, tiles[0].data.shape
    if any(tile.static != static or tile.data.shape != valid for tile in tiles[1:]):
        static, tiles = _broadcast(tiles)
    fitting = iter(tiles)
    values = [next(fitting).data if isinstance(operand, Tile) else operand for operand in operands]
    data = formula(*values)
    junk_formula = junk_formula or (lambda *masks: functools.reduce(torch.logical_or, masks))
    return Tile(data, static, spread(tiles, lambda *masks: junk_formula(*masks).expand(data.shape)))


def _broadcast(tiles: list[Tile]) -> tuple[tuple[int, ...], list[Tile]]:
    rank = max(tile.dim for tile in tiles)
    tiles = [_with_rank(tile, rank) for tile in tiles]
    static, valid = [], []
    for axis, sizes in enumerate(zip(*(tile.static for tile in tiles), strict=True)):
        size = max(sizes)
        if any(n not in (1, size) for n in sizes):
            raise misuse(f"the shapes {' and '.join(str(list(tile.static)) for tile in tiles)} do not broadcast.")
        static.append(size)
        valid.append(tiles[sizes.index(size)].data.shape[axis])  # the first operand that spans the axis decides
    for tile in tiles:
        require_one_axis(tile, static)
    if current.run.settings.get("operation_options", {}).get("combine_axis", versions.require_tried().combines_axes):
        _check_combined_axis(tiles)
    wanted = [[v if n == size else 1 for n, size, v in zip(t.static, static, valid, strict=True)] for t in tiles]
    cause = "the first operand decides the valid shape, so this takes"
    return tuple(static), [fitted(t, shape, cause, _WIDER_FIX, True) for t, shape in zip(tiles, wanted, strict=True)]


def require_one_axis(tile: Tile, shape: Sequence[int]) -> None:
    if sum(n != size for n, size in zip(tile.static, shape, strict=True)) < 2:
        return
    if not (versions.require_tried().broadcasts_several_axes or hooks.needs_later_release()):
        problem = f"PyPTO 0.2.0 broadcasts along one axis only, so not from {list(tile.static)} to {list(shape)}."
        fix = "widen the smaller operand along one axis first, with pypto.expand_clone, or use PyPTO 9.1."
        raise misuse(problem, fix)
    hooks.note_later("a broadcast along several axes")


def _check_static(tile: Tile) -> None:
    if tile.dynamic:
        problem = f"{tile.label} has a dynamic axis, and PyPTO's compiler refuses arithmetic on all of such a tensor."
        warn("dynamic-operand", problem, "loop over views of a constant shape.")


def _with_rank(tile: Tile, rank: int) -> Tile:
    if tile.dim == rank:
        return tile
    front = (None,) * (rank - tile.dim)
    return Tile(tile.data[front], (1,) * len(front) + tile.static, spread([tile], lambda mask: mask[front]))


def _check_combined_axis(tiles: list[Tile]) -> None:
    columns = [tile for tile in tiles if tile.static[-1] == 1 and math.prod(tile.static) > 1]
    if any(tile.view_of is not None and tile.view_of.static[-1] > 1 for tile in columns):
        problem = (
            "with combine_axis=True, an [n, 1] operand must be contiguous, but this is a column of a wider tensor."
        )
        warn("combine-axis", problem, "turn combine_axis off, or pass the column as a tensor of its own.")


def _common_dtype(name: str, *operands: Any) -> torch.dtype:
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    if not tiles:
        raise TypeError("one operand must be a tensor")
    if any(tile.data.dtype != tiles[0].data.dtype for tile in tiles):
        problem = f"pypto.{name} takes one dtype, but got {' and '.join(tile.dtype.name for tile in tiles)}."
        raise misuse(problem, "convert one operand with pypto.cast.")
    return tiles[0].data.dtype


def _as_operand(value: Any, dtype: torch.dtype) -> Any:
    return value if isinstance(value, Tile) else rounded(number_of(value), dtype)


def _in_dtype(result: Tile, dtype: torch.dtype) -> Tile:
    if result.data.dtype not in (dtype, torch.bool):
        result.data = result.data.to(dtype)
    return result


def _note_precision(precision_type: Any) -> None:
    """Either choice gives PyTorch's value here."""
    if precision_type is not None:
        hooks.note_later("precision_type")


def unary(formula: Formula, x: Tile, precision_type: Any = None) -> Tile:
    _check_static(x)
    _note_precision(precision_type)
    if formula is torch.reciprocal and x.data.dtype == torch.float32 and not (x.is_widened or precision_type):
        problem = "the chip's reciprocal, which `number / tensor` also uses, misses 1e-4 in fp32."
        warn("reciprocal", problem, "divide two tensors: `pypto.full(...) / x`, or `y / x`.")
    return _in_dtype(Tile(formula(x.data), x.static, x.junk), x.data.dtype)


def binary(name: str, formula: Formula, left: Any, right: Any, precision_type: Any = None) -> Tile:
    _note_precision(precision_type)
    dtype = _common_dtype(name, left, right)
    if name in _COMPARISONS:
        if isinstance(right, int):
            raise misuse(f"pypto.{name} compares with a float, not with the int {right}.", f"write {right}.0.")
        if dtype == torch.int32 and name != "eq":
            warn("int-compare", f"on int32, the chip's {name} tests for equality.", "cast the operands to fp32 first.")
        if dtype == torch.bfloat16:
            problem = "comparing bf16 loses the valid shape and is not reliable on the chip; later PyPTO bans it."
            warn("bf16-compare", problem, "cast the operands to fp32 first.")
    elif name in _NEED_FINITE_SCALARS and not isinstance(right, Tile):
        if isinstance(right, pypto.Element):
            raise misuse(f"pypto.{name} takes a Python number, not an Element.", "pass the number itself.")
        if not math.isfinite(_as_operand(right, dtype)):
            problem = f"the scalar {right} is not finite in {left.dtype.name}, which pypto.{name} does not allow."
            warn("scalar-range", problem, "use a finite value, or choose elements with pypto.where.")
    return _in_dtype(pointwise(formula, _as_operand(left, dtype), _as_operand(right, dtype)), dtype)


def _scaled(name: str, formula: Formula, left: Tile, right: Any, *, alpha: float = 1) -> Tile:
    if alpha != 1:
        right = binary("mul", torch.mul, right, alpha) if isinstance(right, Tile) else right * alpha
    return binary(name, formula, left, right)


for _name, _formula in _UNARY.items():
    operation(_name)(functools.partial(unary, _formula))
for _kind, _table in ((binary, _BINARY), (_scaled, {"add": torch.add, "sub": torch.sub})):
    for _name, _formula in _table.items():
        operation(_name)(functools.partial(_kind, _name, _formula))


@operation("pow")
def power(x: Tile, exponent: Any, precision_type: Any = None) -> Tile:
    _note_precision(precision_type)
    dtype = _common_dtype("pow", x, exponent)
    return _in_dtype(pointwise(torch.pow, x, exponent if isinstance(exponent, Tile) else number_of(exponent)), dtype)


@operation("round")
def round_to(x: Tile, decimals: int = 0) -> Tile:
    return _in_dtype(pointwise(lambda values: values.float().round(decimals=decimals), x), x.data.dtype)


@operation("clip")
def clip(x: Tile, low: Any = None, high: Any = None) -> Tile:
    x = x if low is None else binary("clip", torch.maximum, x, low)
    return x if high is None else binary("clip", torch.minimum, x, high)


def _leaky(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    return torch.where(x >= 0, x, x * slope).to(x.dtype)


@operation("lrelu")
def lrelu(x: Tile, slope: Any = 0.01) -> Tile:
    slope = number_of(slope)
    used = rounded(slope, torch.float16 if x.data.dtype == torch.float16 else torch.float32)
    if not 0 <= slope < math.inf:
        warn("lrelu-slope", f"lrelu needs a finite slope of 0 or more, not {slope}.", "use pypto.where.")
    elif used.dtype == torch.float16 and float(used) != slope:
        warn("lrelu-slope", f"on fp16, lrelu rounds its slope of {slope} to {float(used)}.", "cast to fp32 first.")
    return pointwise(lambda values: _leaky(values.float(), used.float()).to(values.dtype), x)


@operation("prelu")
def prelu(x: Tile, weight: Tile) -> Tile:
    _common_dtype("prelu", x, weight)
    if x.dim < 2 or weight.static != x.static[1:2]:
        raise misuse(f"pypto.prelu needs one weight for each index of axis 1 of {list(x.static)}, not {weight.shape}.")
    back = (..., *(None,) * (x.dim - 2))
    column = Tile(weight.data[back], weight.static + (1,) * (x.dim - 2), spread([weight], lambda mask: mask[back]))
    return pointwise(_leaky, x, column)


@operation("where")
def where(condition: Tile, if_true: Any, if_false: Any) -> Tile:
    choices = if_true, if_false
    if any(isinstance(choice, Tile) for choice in choices):
        dtype = _common_dtype("where", *choices)
    else:
        dtype = torch_dtype(if_true.dtype) if isinstance(if_true, pypto.Element) else torch.float32
    if dtype != torch.float32 and any(isinstance(choice, int | float) for choice in choices):
        problem = "pypto.where makes a Python number fp32, which is unsafe beside a tensor of another dtype."
        warn("where-scalar", problem, "pass `pypto.Element(x.dtype, number)`.")
    picked: list[torch.Tensor] = []

    def formula(test: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        if test.dtype == torch.uint8:
            raise refusal("pypto.where on packed bits", "Give it a condition of bool, as pypto.gt makes.")
        picked.append(test)
        return torch.where(test, first, second)

    def junk_formula(test: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
        """Junk in the choice that is not taken does no harm: masking with where is a way to mend padding."""
        remaining = iter(masks)
        first, second = (next(remaining) if isinstance(choice, Tile) else False for choice in choices)
        return test | torch.where(picked[0], first, second)

    return pointwise(formula, condition, *(_as_operand(c, dtype) for c in choices), junk_formula=junk_formula)
