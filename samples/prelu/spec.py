"""The contract of PReLU: x where x > 0, else weight * x."""

from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    FLOATS,
    FP8,
    ArgumentError,
    Backward,
    Case,
    Operator,
    Shape,
    Sharding,
    exact,
    output_like,
    require_like,
    require_tensor,
)


# EDIT: the arguments, their checks and the output's shape.
def infer(x: Tensor, weight: Tensor) -> Tensor:
    require_tensor("x", x, FLOATS + FP8)
    require_like("weight", weight, x, or_fp32=True)
    if weight.dim() > 1:
        raise ArgumentError(f"weight: expected a scalar or a 1-D tensor, got shape {list(weight.shape)}")
    if weight.numel() != 1 and weight.numel() != channels(x.shape):
        each = f", or {channels(x.shape)} (one for each {'channel' if x.dim() > 1 else 'element'})" if x.dim() else ""
        raise ArgumentError(f"weight: expected 1 value{each} for x of shape {list(x.shape)}, got {weight.numel()}")
    return output_like(x)


def channels(shape: Shape) -> int:
    """Channels lie on dim 1. Unlike in PyTorch, each element of a 1-D input may be a channel."""
    return shape[min(1, len(shape) - 1)] if shape else 1


def along_channels(weight: Tensor, x: Tensor) -> Tensor:
    return weight.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() else weight.reshape(())


# EDIT: the reference, and PyTorch's own way below it.
def reference(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.where(x > 0, 1, along_channels(weight, x))  # in this form, its gradient is right at x = inf too


def eager(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype in FP8:  # PyTorch has no fp8 PReLU
        return eager(x.float(), weight.float()).to(x.dtype)
    weight = weight.to(x.dtype)  # as autocast does
    return F.prelu(x[None], weight)[0] if x.dim() == 1 else F.prelu(x, weight)


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"x": (3 * torch.randn(shape)).to(dtype), "weight": torch.randn(channels(shape)).to(dtype)}


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


# EDIT: the cases. The quick ones make the default run.
CASES = [
    Case("per_channel", (3, 37, 13, 11), quick=True),
    Case("one_weight", (183, 781), weight=[0.3], dtypes=(bfloat16, float16, float32), quick=True, compiled=False),
    Case("channels_last", (3, 37, 13, 11), x=channels_last, dtypes=(float16, bfloat16, float32), quick=True),
    Case("special_values", (), x=[nan, inf, -inf, -0.0, 0.0, -2, 2], weight=[0.25], quick=True, compiled=False),
    Case("negative_slope", (), x=[-2, 2, 0.0], weight=[-0.5]),
    Case("fp32_weight", (3, 7, 5), weight=lambda w: w.float() / 3, dtypes=(bfloat16, float16)),
    Case("equal_sizes", (5, 5, 5)),
    Case("matrix", (70, 33)),
    Case("per_element", (20_001,)),
    Case("large_planes", (2, 3, 150, 150), quick=True, compiled=False),
    Case("two_levels_of_sums", (150, 3, 2), quick=True, compiled=False),
    Case("rank_5", (2, 3, 5, 7, 2)),
    Case("scalar", (), weight=lambda w: w[0]),
    Case("fp8", (3, 37, 13, 11), dtypes=FP8, only="cuda"),
    Case("many_pixels", (3, 37, 55, 53), x=channels_last, only="cuda"),
    Case("resnet", (5, 256, 56, 56), dtypes=[bfloat16]),
]

BENCHMARKS = [
    Case("per_channel", (16, 256, 64, 64), dtypes=[bfloat16], only="ascend"),
    Case("per_channel", (64, 256, 56, 56), dtypes=[bfloat16], only="cuda"),
    Case("channels_last", (64, 256, 56, 56), x=channels_last, dtypes=[bfloat16], only="cuda"),
    Case("small_planes", (256, 512, 7, 7), dtypes=[float16], only="cuda"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=eager,
    bound=exact,
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    backward=Backward(of=["x", "weight"], empty=output_like),
    flops=lambda x, weight: 2 * x.numel(),
    autocast="fp32_weights",
    sharding=Sharding(lambda axis, x, weight, **_: ["x"] if weight.numel() == 1 or axis != min(1, x.dim() - 1) else []),
)
