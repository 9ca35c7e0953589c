"""The contract of RMSNorm: y = x / sqrt(mean(x²) + eps) * weight, over the last axis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    ArgumentError,
    Backward,
    Case,
    Operator,
    Shape,
    Sharding,
    require_like,
    require_not_negative,
    require_tensor,
    ulps,
)


# EDIT: the arguments, their checks and the output's shape.
def infer(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    require_tensor("x", x)
    if x.dim() == 0:
        raise ArgumentError("x: expected shape [..., width], got a 0-d tensor")
    require_like("weight", weight, x, x.shape[-1:], or_fp32=True)
    require_not_negative("eps", eps)
    return x.new_empty(x.shape)


# EDIT: the reference. It is called in fp64 for the right answer, and in the input's dtype as the peer.
def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.to(weight.dtype), x.shape[-1:], weight, eps).to(x.dtype)


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"x": torch.randn(shape).to(dtype), "weight": torch.randn(shape[-1]).to(dtype)}


def of_every_size(x: Tensor) -> Tensor:
    return (x * torch.logspace(0, 36, len(x))[:, None]).to(x.dtype)


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
QUICK_IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (183, 781), quick=True),
    Case("eps_matters", (2, 5, 33), x=lambda x: x / 100, eps=1e-3, **QUICK_IN_EMU),
    Case("squares_overflow_fp16", (7, 64), x=lambda x: 1000 * x, dtypes=(float16, bfloat16, float32), **QUICK_IN_EMU),
    Case("squares_overflow_fp32", (7, 99), x=of_every_size, dtypes=(float32, bfloat16), **QUICK_IN_EMU),
    Case("fp32_weight", (7, 33), weight=lambda w: w.float() / 3, dtypes=(bfloat16, float16), **QUICK_IN_EMU),
    Case("width_1", (5, 1), eps=0.5),
    Case("llama", (1024, 4096), dtypes=[bfloat16]),
]
BENCHMARKS = [
    Case("square", (4096, 4096), dtypes=[float16], only="ascend", cann_us=75.7),
    Case("llama", (2048, 4096), dtypes=[bfloat16]),
    Case("wide", (8192, 5120), dtypes=[bfloat16], only="cuda"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=reference,
    bound=ulps(1, fp32=32),  # units in the last place; in fp32 a long row's sum rounds many times
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    backward=Backward(of=["x", "weight"]),
    flops=lambda x, **_: 4 * x.numel(),
    autocast="fp32_weights",
    sharding=Sharding.rows("x"),
)
