"""The contract of the cross-entropy loss, as F.cross_entropy has it for targets that are class numbers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    ArgumentError,
    Backward,
    Case,
    Comparison,
    Operator,
    Shape,
    Sharding,
    cancelling,
    require_choice,
    require_indices,
    require_int,
    require_tensor,
)


def class_axis(logits: Tensor) -> int:
    return min(logits.dim() - 1, 1)


# EDIT: the arguments, their checks and the output's shape.
def infer(logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    require_tensor("logits", logits)
    if logits.dim() == 0 or logits.shape[class_axis(logits)] == 0:
        raise ArgumentError(
            f"logits: expected shape [batch, classes, ...] with 1 class or more, got {list(logits.shape)}"
        )
    require_tensor("target", target, (torch.int64, torch.int32))
    if target.device != logits.device:
        raise ArgumentError(
            f"target: expected the logits' device {logits.device}, got {target.device}; move it with .to"
        )
    if list(target.shape) != (shape := [*logits.shape[: class_axis(logits)], *logits.shape[2:]]):
        raise ArgumentError(
            f"target: expected shape {shape}, which is the logits' without the classes on axis 1, got "
            f"{list(target.shape)}. If the classes come last, flatten the other axes first."
        )
    require_int("ignore_index", ignore_index, held_by=target.dtype)
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    return logits.new_empty(target.shape if reduction == "none" else ())


def check_targets(logits: Tensor, target: Tensor, ignore_index: int, **_: Any) -> None:
    require_indices("target", target, logits.shape[class_axis(logits)], used=target != ignore_index)


def keeps(logits: Tensor, target: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, and its sum of exp(logit - largest). As one number, large logits would lose digits."""
    return logits.new_empty(target.numel(), 1, dtype=float32), logits.new_empty(target.numel(), 1, dtype=float32)


def empty_gradient(logits: Tensor) -> Tensor:
    """Where the classes lie last in memory, as in a transposed [batch, seq, classes], the gradient's do too."""
    if logits.dim() > 2 and logits.stride(1) == 1:
        return logits.new_empty(logits.movedim(1, -1).shape).movedim(-1, 1)
    return logits.new_empty(logits.shape)


# EDIT: the reference. It is called in fp64 for the right answer, and in the input's dtype as the peer.
def reference(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return F.cross_entropy(logits, target.long(), ignore_index=ignore_index, reduction=reduction)


def terms(c: Comparison) -> Tensor:
    """A sure row's loss is log(1 + a little), and fp32 holds that sum to a few parts in ten million."""
    rows = c.arguments["target"].numel() if c.arguments["reduction"] == "sum" else 1
    return c.reference.abs() + 0.02 * rows


def gradient_terms(c: Comparison) -> Tensor:
    """Only the target's element is a difference: its probability, less 1."""
    axis = class_axis(c.arguments["logits"])
    target = c.arguments["target"].long().unsqueeze(axis)
    counted = target != c.arguments["ignore_index"]
    grad = c.arguments["grad_out"].double().abs().expand(c.arguments["target"].shape).unsqueeze(axis)
    grad = grad / counted.sum() if c.arguments["reduction"] == "mean" else grad
    return c.reference.abs().scatter_add(axis, target * counted, torch.where(counted, 0.02 * grad, 0.0))


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    logits = (3 * torch.randn(shape)).to(dtype)
    target = torch.randint(max(shape[class_axis(logits)], 1), (*shape[: class_axis(logits)], *shape[2:]))
    target.view(-1)[1::5] = -100
    return {"logits": logits, "target": target}


def every_column(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return example(shape, dtype) | {"target": torch.arange(shape[0]) % shape[1]}


def sure(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    named = every_column(shape, dtype)
    return named | {"logits": named["logits"] + 25 * F.one_hot(named["target"], shape[1])}


def mostly_masked(logits: Tensor) -> Tensor:
    return logits.masked_fill(torch.arange(logits.shape[1]) < logits.shape[1] - 9, -torch.inf)


# EDIT: the cases. The quick ones make the default run.
CHEAP: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (45, 781), logits=lambda x: x - 200, quick=True),
    Case("long_rows", (3, 20_001), target=[20_000, -100, 7], reduction="none", dtypes=(bfloat16, float32), quick=True),
    Case("every_column", (75, 75), example=every_column, ignore_index=20, reduction="none", **CHEAP),
    Case("sum", (33, 50), target=Tensor.int, reduction="sum", dtypes=(float16, bfloat16, float32), **CHEAP),
    Case("far_apart", (9, 70), logits=lambda x: 50 * x + 1000, reduction="none", **CHEAP),
    Case("sure", (20, 50), example=sure, reduction="none"),
    Case("masked", (2, 40_000), logits=mostly_masked, target=[39_991, 39_999], dtypes=(float32, float16), **CHEAP),
    Case("all_ignored", (2, 3), target=[-100, -100], **CHEAP),
    Case("one_class", (4, 1)),
    Case("strided", (40, 40), logits=Tensor.t, target=lambda t: t.repeat_interleave(2)[::2], **CHEAP),
    Case("one_row", (30,), reduction="none"),
    Case("short_further_axes", (3, 41, 2, 3), reduction="sum", **CHEAP),
    Case("sequences", (2, 70, 9), logits=lambda x: x.mT.contiguous().mT, **CHEAP),  # a model's output, transposed
    Case("llama", (32, 128_256), dtypes=[bfloat16]),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    bound=cancelling(terms),
    example=example,
    cases=CASES,
    benchmarks=[
        Case("small_vocabulary", (4096, 8192), dtypes=[bfloat16], only="ascend", cann_us=254.7),
        Case("llama_vocabulary", (256, 128_256), dtypes=[bfloat16], only="ascend"),
    ],
    backward=Backward(of=["logits"], keeps=keeps, empty=empty_gradient, bound=cancelling(gradient_terms)),
    flops=lambda logits, **_: 4 * logits.numel(),
    check_values=check_targets,
    autocast="fp32",
    sharding=Sharding.batch("logits", "target", counted=lambda target, ignore_index, **_: target != ignore_index),
)
