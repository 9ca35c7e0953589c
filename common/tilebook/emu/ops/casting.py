"""pypto.cast, with its rounding modes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import pypto
import torch

from tilebook.emu.ops.base import operation
from tilebook.emu.state import warn
from tilebook.emu.tile import Tile, torch_dtype

_ON_THE_CHIP = {
    "FP32": "FP32 BF16 FP16 INT16 INT32 INT64",
    "FP16": "FP32 INT32 INT16 INT8 UINT8",
    "BF16": "FP32 INT32",
    "INT32": "FP32 FP16 INT16 INT64",
    "INT16": "FP32 FP16",
    "INT64": "FP32 INT32",
    "INT8": "FP16",
    "UINT8": "FP16",
}
_LISTED = {(f"DT_{source}", f"DT_{target}") for source, targets in _ON_THE_CHIP.items() for target in targets.split()}

_TO_WHOLE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "CAST_NONE": torch.trunc,
    "CAST_RINT": torch.round,
    "CAST_ROUND": lambda x: torch.where(x.frac().abs() == 0.5, x + x.frac(), x.round()),  # ties away from zero
    "CAST_FLOOR": torch.floor,
    "CAST_CEIL": torch.ceil,
    "CAST_TRUNC": torch.trunc,
}


@functools.lru_cache(typed=True)
def _name(member: Any) -> str:
    """PyPTO searches the enum for it each time."""
    return member.name


@operation("cast")
def cast(x: Tile, dtype: Any, mode: Any = pypto.CastMode.CAST_NONE, satmode: Any = pypto.SaturationMode.OFF) -> Tile:
    """An integer saturates whatever `satmode` says, as in the code that PyPTO 0.2.0 generates."""
    data, target = x.data, torch_dtype(dtype)
    mode = _name(mode)
    if target == data.dtype and mode == "CAST_NONE":
        return x
    if (_name(x.dtype), _name(dtype)) not in _LISTED:
        problem = f"the chip has no cast from {x.dtype.name} to {dtype.name} with a promised result."
        warn("cast-pair", problem, "go through fp32 (fp16 for 8-bit integers); round with pypto.round, floor or ceil.")
    if data.is_floating_point() and target != torch.bool and (target == data.dtype or not target.is_floating_point):
        data = _TO_WHOLE[mode](data)
    if target.is_floating_point:
        data = data.to(target) if mode in ("CAST_NONE", "CAST_RINT") else _directed(data, target, mode)
    elif target != torch.bool and data.is_floating_point():
        limits = torch.iinfo(target)
        data = data.double().nan_to_num(0).clamp(limits.min, math.nextafter(limits.max + 1, 0)).long()
    elif target != torch.bool:
        data = data.long().clamp(torch.iinfo(target).min, torch.iinfo(target).max)
    return Tile(data.to(target), x.static, x.junk)


def _directed(data: torch.Tensor, target: torch.dtype, mode: str) -> torch.Tensor:
    """Narrow to the neighbour that `mode` picks, of the two that enclose each value."""
    exact, nearest = data.double(), data.to(target)
    down = torch.where(nearest.double() > exact, nearest.nextafter(nearest.new_tensor(-math.inf)), nearest)
    up = torch.where(nearest.double() < exact, nearest.nextafter(nearest.new_tensor(math.inf)), nearest)
    if mode == "CAST_ROUND":
        return torch.where(exact - down == up - exact, torch.where(exact > 0, up, down), nearest)
    if mode == "CAST_ODD":
        return torch.where(down.view(getattr(torch, f"int{8 * target.itemsize}")) % 2 == 1, down, up)
    return {"CAST_FLOOR": down, "CAST_CEIL": up, "CAST_TRUNC": torch.where(exact > 0, down, up)}[mode]
