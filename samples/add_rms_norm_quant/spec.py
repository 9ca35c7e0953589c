"""The contract of a residual add, an RMSNorm and a quantisation of each row to int8, as one operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    ArgumentError,
    Case,
    Operator,
    Shape,
    Sharding,
    exact,
    nearest_integer,
    require_like,
    require_not_negative,
    require_tensor,
    ulps,
)

LARGEST = 127  # EDIT: the integer that a row's largest magnitude becomes.


# EDIT: the arguments, their checks, and the outputs' shapes and dtypes.
def infer(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    require_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ArgumentError(f"x: expected shape [..., width] with a width of 1 or more, got {list(x.shape)}")
    require_like("residual", residual, x, x.shape)
    require_like("weight", weight, x, x.shape[-1:], or_fp32=True)
    require_not_negative("eps", eps)
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=float32), x.new_empty(x.shape)


# EDIT: the reference. It leaves the values unrounded, so that their bound can tell how near a tie each one is.
def reference(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, given_dtypes: dict[str, torch.dtype] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, float32)
    total = (x + residual).to(given_dtypes["x"] if given_dtypes else x.dtype).to(wide)
    rms = (total.square().mean(-1, keepdim=True) + eps).sqrt()
    weighted = total * weight.to(wide)  # exact in 16 bits, so that fp32 finds the same peaks as fp64
    scale = weighted.abs().amax(-1, keepdim=True) / rms / LARGEST
    # The values go by the scale as it is stored, unless that is subnormal and has lost digits.
    step = torch.where(scale < torch.finfo(float32).smallest_normal, scale, scale.float())
    return (weighted / rms / step.masked_fill(step == 0, 1.0)).detach(), scale.squeeze(-1), total


def eager(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    total = x + residual
    normed = F.rms_norm(total.float(), x.shape[-1:], weight.float(), eps)
    scale = normed.abs().amax(-1, keepdim=True) / LARGEST
    return (normed / scale.masked_fill(scale == 0, 1.0)).round().to(torch.int8), scale.squeeze(-1), total


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    x, residual = torch.randn(2, *shape).to(dtype)
    return {"x": x, "residual": 2 * residual, "weight": torch.randn(shape[-1]).to(dtype)}


def times(factor: float) -> dict[str, Any]:
    return dict.fromkeys(("x", "residual"), lambda tensor: tensor * factor)


# EDIT: the cases. The quick ones make the default run.
CHEAP: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (45, 781), dtypes=(bfloat16, float16, float32), quick=True),
    Case("eps_matters", (2, 5, 33), **times(0.01), eps=1e-3, dtypes=(float16, bfloat16, float32), quick=True),
    Case("vector", (70,), **CHEAP),
    Case("squares_overflow_fp16", (7, 64), **times(1000), dtypes=(float16, bfloat16, float32), **CHEAP),
    Case("zeros", (2, 40), **times(0), **CHEAP),
    Case("not_finite", (2, 3), x=[[torch.nan, 1, 2], [torch.inf, 1, 2]], **CHEAP),
    Case("tiny", (2, 40), **times(1e-30), dtypes=(float32, bfloat16), **CHEAP),
    Case("subnormal", (3, 40), **times(1e-40), dtypes=(float32, bfloat16), **CHEAP),
    Case("tiny_with_no_eps", (3, 40), **times(1e-30), eps=0, dtypes=(float32, bfloat16), **CHEAP),
    Case("huge", (3, 40), **times(1e36), dtypes=(bfloat16, float32), **CHEAP),
    Case("width_1", (24, 1), quick=True),
    Case("ties", (1, 6), x=[[1] * 6], residual=[[0] * 6], weight=[127, 0.5, 1.5, 2.5, -2.5, -126.5], eps=0, **CHEAP),
    Case("fp32_weight", (7, 33), weight=lambda w: w.float() / 3, dtypes=(bfloat16, float16)),
    Case("strided", (40, 40), x=Tensor.t, residual=Tensor.t, weight=lambda w: w.repeat_interleave(2)[::2], **CHEAP),
    Case("long_rows", (3, 20_001), dtypes=(bfloat16, float32), **CHEAP),
    Case("llama", (1024, 4096), dtypes=[bfloat16]),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=eager,
    outputs=("values", "scale", "sum"),
    bound=(nearest_integer, ulps(32), exact),
    example=example,
    cases=CASES,
    benchmarks=[Case("prefill", (4096, 4096), dtypes=[float16], only="ascend", cann_us=160.5)],
    flops=lambda x, **_: 8 * x.numel(),
    sharding=Sharding.rows("x", "residual"),
)
