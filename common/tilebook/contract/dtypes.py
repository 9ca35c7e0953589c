"""Names for dtypes and shapes, as people type them and as we print them."""

import re
from collections.abc import Sequence

import torch

from tilebook.errors import SetupError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)

_MOST_AXES = 64
_SHORT = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e5m2: "e5m2",
}
_TYPED = {
    **{name: dtype for dtype, name in _SHORT.items()},
    **{name.replace("fp", "f"): dtype for dtype, name in _SHORT.items()},
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def dtype_name(dtype: torch.dtype) -> str:
    return _SHORT.get(dtype) or str(dtype).removeprefix("torch.")


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = _TYPED.get(name) or vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise SetupError(f"{text!r} is not a dtype. Use a name such as fp32, fp16, bf16 or int32.")
    return dtype


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "()"


def parse_shape(text: str) -> tuple[int, ...]:
    inner = text.strip().strip("()[]").strip().removesuffix(",")
    sizes = re.split(r"\s*[xX×*,]\s*", inner)
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", size) for size in sizes):
        raise SetupError(f"{text!r} is not a shape. Write sizes joined by x or commas, such as 4096x4096.")
    if len(sizes) > _MOST_AXES:
        raise SetupError(f"That shape has {len(sizes)} axes, and PyTorch's operators take {_MOST_AXES}. Merge some.")
    return tuple(int(size) for size in sizes)
