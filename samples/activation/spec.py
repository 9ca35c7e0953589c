"""The contracts of SiLU, GELU, SwiGLU and GeGLU. A gated form is act(gate) * up."""

from math import inf, nan, pi, sqrt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    Backward,
    Case,
    Operator,
    Shape,
    Sharding,
    last_place,
    output_like,
    require_choice,
    require_like,
    require_tensor,
)


# EDIT: the arguments, their checks and the output's shape.
def infer_silu(x: Tensor) -> Tensor:
    require_tensor("x", x)
    return output_like(x)


def infer_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    require_choice("approximate", approximate, ("none", "tanh"))
    return infer_silu(x)


def infer_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    require_tensor("gate", gate)
    require_like("up", up, gate, gate.shape)
    return output_like(gate)


def infer_geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    require_choice("approximate", approximate, ("none", "tanh"))
    return infer_swiglu(gate, up)


# EDIT: the references. 1 + erf and 1 + tanh cancel in the negative tail, even in fp64; erfc and sigmoid do not.
def silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def eager_silu(x: Tensor) -> Tensor:
    return F.silu(x)


def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x * torch.sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3))
    return x * 0.5 * torch.erfc(-x / sqrt(2))


def one_input(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"x": (3 * torch.randn(shape)).to(dtype)}


def two_inputs(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"gate": (3 * torch.randn(shape)).to(dtype), "up": torch.randn(shape).to(dtype)}


def packed_halves(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    gate, up = torch.cat(list(two_inputs(shape, dtype).values()), -1).chunk(2, -1)
    return {"gate": gate, "up": up}


def extremes(x: Tensor) -> Tensor:
    largest = torch.finfo(x.dtype).max
    return x.new_tensor([inf, -inf, nan, largest, -largest, 0, 12, -14, 50, 300, -88, -90, 1e20, -1e20])


QUICK_IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}


# EDIT: the cases. The quick ones make the default run.
def cases(first: str, dtype: torch.dtype, **options: Any) -> list[Case]:
    """The cases that all four share. `first` names the activated argument; the default run uses `dtype`."""
    dtypes = sorted((float32, float16, bfloat16), key=lambda other: other != dtype)
    suffix = "".join(f"_{value}" for value in options.values())

    def case(name: str, shape: Shape, change: Any = lambda x: x, **settings: Any) -> Case:
        return Case(name + suffix, shape, **{first: change}, **options, **settings)

    def sweep(x: Tensor) -> Tensor:
        return torch.linspace(-20, 20, len(x)).to(x.dtype)

    # Each dtype may have a formula of its own, so the default run sweeps all three.
    values = [case("sweep", (4001,), sweep, dtypes=[each], **QUICK_IN_EMU) for each in dtypes]
    values.append(case("extremes", (14,), extremes, **QUICK_IN_EMU))
    if options:
        return values
    return [
        case("awkward", (83, 781), dtypes=dtypes, quick=True),
        *values,
        case("rank_5", (2, 3, 5, 7, 11)),
        case("channels_last", (2, 5, 3, 7), lambda x: x.contiguous(memory_format=torch.channels_last)),
        case("scalar", ()),
        case("llama", (280, 14336), dtypes=[bfloat16]),
    ]


GATED_CASES = [
    Case("packed", (37, 150), example=packed_halves, **QUICK_IN_EMU),
    Case("up_transposed", (33, 33), up=lambda up: up.t(), **QUICK_IN_EMU),
    Case("tiny_by_huge", (), gate=[-22], up=[30000]),
]
BENCHMARKS = [
    Case("square", (4096, 4096), dtypes=[bfloat16], only="ascend"),
    Case("llama", (8192, 14336), dtypes=[bfloat16], only="cuda"),
]

SILU = Operator(
    name="silu",
    infer=infer_silu,
    reference=silu,
    eager=eager_silu,
    bound=last_place,
    example=one_input,
    cases=cases("x", float16),
    benchmarks=BENCHMARKS,
    backward=Backward(of=["x"], empty=output_like),
    flops=lambda x: 4 * x.numel(),
    sharding=Sharding.elements("x"),
)
GELU = Operator(
    name="gelu",
    infer=infer_gelu,
    reference=gelu,
    eager=lambda x, approximate: F.gelu(x, approximate=approximate),
    bound=last_place,
    example=one_input,
    cases=cases("x", float32) + cases("x", float32, approximate="tanh"),
    benchmarks=[
        Case("square", (4096, 4096), dtypes=[bfloat16], only="ascend", cann_us=62.3),
        Case("square_fp32", (2048, 2048), dtypes=[float32], only="ascend", cann_us=17.3),
        *BENCHMARKS[1:],
    ],
    backward=Backward(of=["x"], empty=output_like),
    flops=lambda x, **_: 8 * x.numel(),
    sharding=Sharding.elements("x"),
)
SWIGLU = Operator(
    name="swiglu",
    infer=infer_swiglu,
    reference=lambda gate, up: silu(gate) * up,
    eager=lambda gate, up: eager_silu(gate) * up,
    bound=last_place,
    example=two_inputs,
    cases=cases("gate", bfloat16) + GATED_CASES,
    benchmarks=[
        Case("few_rows", (512, 4096), dtypes=[bfloat16], only="ascend"),
        Case("packed", (4096, 4096), dtypes=[bfloat16], only="ascend", example=packed_halves, cann_us=58.8),
        *BENCHMARKS,
        Case("odd", (4093, 11007), dtypes=[bfloat16], only="cuda"),
    ],
    backward=Backward(of=["gate", "up"], empty=output_like),
    flops=lambda gate, up: 5 * gate.numel(),
    autocast="widest",
    sharding=Sharding.elements("gate", "up"),
)
GEGLU = Operator(
    name="geglu",
    infer=infer_geglu,
    reference=lambda gate, up, approximate: gelu(gate, approximate) * up,
    eager=lambda gate, up, approximate: F.gelu(gate, approximate=approximate) * up,
    bound=last_place,
    example=two_inputs,
    cases=cases("gate", bfloat16) + cases("gate", bfloat16, approximate="tanh") + GATED_CASES,
    benchmarks=BENCHMARKS,
    backward=Backward(of=["gate", "up"], empty=output_like),
    flops=lambda gate, **_: 9 * gate.numel(),
    autocast="widest",
    sharding=Sharding.elements("gate", "up"),
)
