"""The contract of a mixture of experts' router: each token's k likeliest experts, and their softmax weights."""

from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    ArgumentError,
    Case,
    Operator,
    Shape,
    Sharding,
    any_order_among_ties,
    last_place,
    require_choice,
    require_int,
    require_tensor,
)


# EDIT: the arguments, their checks and the outputs' shapes.
def infer(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    require_tensor("logits", logits)
    if logits.dim() == 0:
        raise ArgumentError("logits: expected shape [..., experts], got a 0-d tensor")
    require_int("k", k)
    if not 1 <= k <= logits.shape[-1]:
        raise ArgumentError(f"k: expected 1 to the number of experts, {logits.shape[-1]}, got {k}")
    require_choice("renormalize", renormalize, (False, True))
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int32)


# EDIT: the reference. Its sort is stable, so that among ties it picks the same on every device.
def reference(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    top, ids = (part[..., :k] for part in logits.sort(dim=-1, descending=True, stable=True))
    shares = top.softmax(-1) if renormalize else logits.softmax(-1).gather(-1, ids)
    return shares, ids.int()


def eager(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, ids = logits.float().softmax(-1).topk(k)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    return weights.to(logits.dtype), ids.int()


# EDIT: the gradient.
def backward(
    grad_weights: Tensor, _grad_ids: Tensor, _weights: Tensor, ids: Tensor, logits: Tensor, _k: int, renormalize: bool
) -> tuple[Tensor | None, ...]:
    """It follows the ids that the kernel gave. A second top-k might pick other experts among ties."""
    wide, ids = logits.float(), ids.long()
    if renormalize:  # only the chosen experts take part
        wide = torch.full_like(wide, -torch.inf).scatter(-1, ids, wide.gather(-1, ids))
    shares = wide.softmax(-1)
    pulls = shares * torch.zeros_like(wide).scatter(-1, ids, grad_weights.float())
    return (pulls - shares * pulls.sum(-1, keepdim=True)).to(logits.dtype), None, None


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"logits": (2 * torch.randn(shape)).to(dtype), "k": min(shape[-1], 8)}


def mostly_masked(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits < logits.topk(2).values[..., 1:], -torch.inf)


# EDIT: the cases. The quick ones make the default run.
CHEAP: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (183, 77), k=6, logits=lambda x: x - 200, quick=True),
    Case("renormalized", (2, 21, 8), k=2, renormalize=True, dtypes=(float16, bfloat16, float32), quick=True),
    Case("ties", (40, 128), logits=Tensor.round, dtypes=(bfloat16, float16, float32), **CHEAP),
    Case("far_apart", (9, 40), logits=lambda x: 50 * x + 1000, k=3, **CHEAP),
    Case("masked", (5, 40), logits=mostly_masked, k=4, **CHEAP),
    Case("one_of_one", (1,), **CHEAP),
    Case("all_experts", (6, 19), k=19, renormalize=True),
    Case("many_experts", (3, 3000), k=40),
    Case("deepseek", (16_384, 256), dtypes=[bfloat16], check_gradients=False),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=eager,
    outputs=("weights", "ids"),
    bound=(last_place, any_order_among_ties(lambda c: c.arguments["logits"])),
    example=example,
    cases=CASES,
    benchmarks=[Case("prefill", (4096, 256), dtypes=[bfloat16], only="ascend")],
    backward=backward,
    flops=lambda logits, **_: 5 * logits.numel(),
    sharding=Sharding.rows("logits"),
)
