"""The contract of linspace: `steps` evenly spaced values from `start` to `end`, with ATen's signature."""

import math
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int32, int64

from tilebook.spec import (
    FLOATS,
    INTEGERS,
    ArgumentError,
    Case,
    Comparison,
    Operator,
    Shape,
    require_choice,
    require_dtype,
    require_int,
    require_number,
    require_tensor,
    ulp,
)


# EDIT: the arguments, their checks and the output's shape.
def infer(
    start: float | Tensor,
    end: float | Tensor,
    steps: int,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    pin_memory: bool | None = None,
) -> Tensor:
    require_int("steps", steps)
    if steps < 0:
        raise ArgumentError(f"steps: expected a number that is not negative, got {steps}")
    dtype = dtype or torch.get_default_dtype()
    require_dtype("dtype", dtype, FLOATS + INTEGERS)
    require_choice("layout", layout, (None, torch.strided))
    check_end("start", start, dtype, used=steps > 0)
    check_end("end", end, dtype, used=steps > 1)
    on_device = {
        name: v.device for name, v in (("start", start), ("end", end)) if isinstance(v, Tensor) and not v.is_cpu
    }
    if device is None:
        device = next(iter(on_device.values()), None)
    out = torch.empty(steps, dtype=dtype, device=device, pin_memory=bool(pin_memory))
    for name, found in on_device.items():
        if found != out.device:
            raise ArgumentError(f"{name}: expected a tensor on {out.device} or on the CPU, got one on {found}")
    return out


def check_end(name: str, value: float | Tensor, dtype: torch.dtype, used: bool) -> None:
    """A tensor's value is not checked: reading it would wait for the device."""
    if isinstance(value, Tensor):
        require_tensor(name, value, (*FLOATS, torch.float64, *INTEGERS))
        if value.dim() != 0:
            raise ArgumentError(f"{name}: expected a number or a 0-d tensor, got shape {list(value.shape)}")
        return
    require_number(name, value)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    slack = 0 if dtype.is_floating_point else 1  # an integer's fraction is dropped first
    if used and not (limits.min <= value <= limits.max or limits.min - slack < value < limits.max + slack):
        raise ArgumentError(f"{name}: expected a finite number that {dtype} holds without overflow, got {value}")


# EDIT: the reference.
def reference(
    start: float | Tensor, end: float | Tensor, steps: int, dtype: torch.dtype | None, device: Any, **_: Any
) -> Tensor:
    first, last = (v.item() if isinstance(v, Tensor) else v for v in (start, end))
    if dtype is None or dtype.is_floating_point:
        return torch.linspace(first, last, steps, dtype=torch.float64, device=device)
    # PyTorch's rule (truncate the ends, then each value toward zero) in exact arithmetic, where it uses fp64.
    first, gaps = int(first), max(steps - 1, 1)
    span = int(last) - first if steps > 1 else 0
    scaled = (first * gaps + i * span for i in range(steps))
    return torch.tensor([v // gaps if v >= 0 else -(-v // gaps) for v in scaled], dtype=int64, device=device)


def bound(c: Comparison) -> str | None:
    if not c.dtype.is_floating_point or len(c.got) == 0:
        return c.within(0.0, "the exact value")
    got, ends = c.got.double(), c.rounded[[0, -1]]
    allowed, name = 4 * ulp(c.reference[[0, -1]].abs().max(), float32), "4 ULP of the larger end"
    if c.dtype != float32:
        crosses_zero = ends[0] * ends[1] < 0
        allowed, name = torch.maximum(ulp(c.rounded, c.dtype), allowed * crosses_zero), "1 ULP"
    ends_exact = torch.ones_like(got, dtype=torch.bool)
    ends_exact[[0, -1]] = got[[0, -1]] == ends
    ordered = got.diff(prepend=got[:1]) * (ends[1] - ends[0]).sign() >= 0
    return (
        c.within(allowed, name) or c.everywhere(ends_exact, "an inexact end") or c.everywhere(ordered, "out of order")
    )


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"start": -3.7 if dtype.is_signed else 3, "end": 11.3, "steps": math.prod(shape), "dtype": dtype}


# EDIT: the cases. The quick ones make the default run.
WIDE = (int32, int64)
QUICK_IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (100_003,), quick=True),
    Case("falling", (42,), start=1, end=0, dtypes=(bfloat16, float16, float32), **QUICK_IN_EMU),
    Case("tensor_ends", (1001,), start=lambda _: torch.tensor(1.0), end=lambda _: torch.tensor(3), **QUICK_IN_EMU),
    Case("integers", (10_001,), start=-1_000_000_007, end=1_999_999_999, dtypes=WIDE, quick=True),
    Case("no_steps", (0,)),
    Case("one_step", (1,), start=3, end=math.inf, dtypes=FLOATS + WIDE, **QUICK_IN_EMU),
    Case("two_steps", (2,), dtypes=FLOATS + INTEGERS),
    Case("constant", (33,), start=0.1, end=0.1),
    Case("narrow", (70_001,), start=1000, end=1000.01, **QUICK_IN_EMU),
    Case("unit", (140_001,), start=0, end=1),
    Case("through_zero", (1001,), start=-1, end=1),
    Case("widest", (5,), start=-3e38, end=3e38, dtypes=(float32, bfloat16), **QUICK_IN_EMU),
    Case("widest_fp16", (5,), start=-60000, end=60000, dtypes=[float16]),
    Case("repeats", (43,), start=0, end=6, dtypes=INTEGERS),
    Case("fractional_ends", (5,), start=2.9, end=8.9, dtypes=WIDE),
    Case("toward_zero", (77,), start=120, end=-120, dtypes=(torch.int8, torch.int16, *WIDE), **QUICK_IN_EMU),
    Case("many_gaps", (200_003,), start=2**31 - 1, end=-(2**31), dtypes=[int32], **QUICK_IN_EMU),
    Case("widest_int32", (5,), start=-2e9, end=2e9, dtypes=WIDE),
    Case("widest_int64", (1001,), start=-(2**63), end=2**63 - 1, dtypes=[int64], only="cuda"),
    Case("past_2_to_24", (2**24 + 1001,), start=-0.7, end=0.9, dtypes=[float32]),
]

BENCHMARKS = [
    Case("large", (2**24,), dtypes=[float32], only="ascend"),
    Case("huge", (1_028_344_234,), dtypes=[float32], only="cuda"),
    Case("huge", (465_792_052,), dtypes=[bfloat16], only="cuda"),
    Case("medium", (12_677_224,), dtypes=[bfloat16], only="cuda"),
    Case("medium", (2_767_021,), dtypes=[float32], only="cuda"),
    Case("small", (11_930,), dtypes=[float16], only="cuda"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=lambda start, end, steps, dtype, device, **_: torch.linspace(start, end, steps, dtype=dtype, device=device),
    bound=bound,
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    flops=lambda steps, **_: 2 * steps,
)
