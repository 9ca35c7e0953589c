"""The contracts of a mixture of experts, and of the grouped product that it is made of.

grouped_linear:  y[t] = x[t] @ weight[g].T, for the rows ends[g - 1] <= t < ends[g]; later rows are 0
moe:             y[t] = the sum over j of weights[t, j] * down(silu(gate(x[t])) * up(x[t])), by expert ids[t, j]
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32, int32

from tilebook.spec import (
    ArgumentError,
    Backward,
    Case,
    Comparison,
    Operator,
    Shape,
    Sharding,
    cancelling,
    like_pytorch,
    require_indices,
    require_like,
    require_tensor,
)


def infer_grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    require_tensor("x", x)
    require_like("weight", weight, x)
    if x.dim() != 2:
        raise ArgumentError(f"x: expected shape [tokens, inputs], got {list(x.shape)}")
    if weight.dim() != 3 or weight.shape[2] != x.shape[1]:
        raise ArgumentError(f"weight: expected shape [groups, outputs, {x.shape[1]}], got {list(weight.shape)}")
    require_like("ends", ends, x.new_empty(0, dtype=int32), weight.shape[:1])
    return x.new_empty(x.shape[0], weight.shape[1])


def check_ends(x: Tensor, ends: Tensor, **_: Any) -> None:
    require_indices("ends", ends, len(x) + 1)
    if len(falls := (ends[1:] < ends[:-1]).nonzero()):
        at = int(falls[0]) + 1
        raise ArgumentError(
            f"ends[{at}]: expected at least the {int(ends[at - 1])} before it, got {int(ends[at])}; "
            "pass running ends, as sizes.cumsum(0).int() gives"
        )


# EDIT: the arguments, their checks and the output's shape.
def infer_moe(
    x: Tensor, ids: Tensor, weights: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    require_tensor("x", x)
    if x.dim() == 0:
        raise ArgumentError("x: expected shape [..., hidden], got a 0-d tensor")
    require_tensor("ids", ids, [int32])
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise ArgumentError(f"ids: expected x's shape {list(x.shape)} but for the last axis, got {list(ids.shape)}")
    require_like("ids", ids, x.new_empty(0, dtype=int32))
    require_like("weights", weights, x, ids.shape, or_fp32=True)
    require_like("gate_weight", gate_weight, x)
    if gate_weight.dim() != 3 or gate_weight.shape[2] != x.shape[-1]:
        expected = f"[experts, inner, {x.shape[-1]}]"
        raise ArgumentError(f"gate_weight: expected shape {expected}, got {list(gate_weight.shape)}")
    experts, inner, hidden = gate_weight.shape
    require_like("up_weight", up_weight, x, (experts, inner, hidden))
    require_like("down_weight", down_weight, x, (experts, hidden, inner))
    return x.new_empty(x.shape)


def check_ids(ids: Tensor, gate_weight: Tensor, **_: Any) -> None:
    require_indices("ids", ids, len(gate_weight), used=ids >= 0)


def sizes_of(ends: Tensor, tokens: int) -> list[int]:
    """Of each group, and then of the rows that are in none."""
    edges = [0, *ends.tolist(), tokens]
    return [end - start for start, end in itertools.pairwise(edges)]


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    *groups, rest = x.split(sizes_of(ends, len(x)))
    zeros = F.linear(rest[:, :0], weight[:, :, :0].sum(0))  # a sum of nothing, so that each has a gradient
    return torch.cat([*map(F.linear, groups, weight), zeros])


# EDIT: the activation, for the reference and the gradients.
def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def by_groups(
    product: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor, gate_weight: Tensor, up_weight: Tensor,
    down_weight: Tensor,
) -> Tensor:  # fmt: skip
    """moe as a sort, and three grouped products. A pair is one token with one of its experts."""
    (experts, _, hidden), pairs = gate_weight.shape, ids.numel()
    chosen, order = ids.where(ids >= 0, experts).flatten().float().sort(stable=True)
    ends = (chosen < torch.arange(1, experts + 1, device=x.device)[:, None]).sum(1).int()
    rows = x[..., None, :].expand(*ids.shape, hidden).reshape(pairs, hidden)[order]
    y = product(gated(product(rows, gate_weight, ends), product(rows, up_weight, ends)), down_weight, ends)
    y = torch.zeros_like(y).index_copy(0, order, y).view(*ids.shape, hidden)
    return (y * weights.where(ids >= 0, 0.0)[..., None]).sum(-2).to(x.dtype)


def moe(**arguments: Tensor) -> Tensor:
    return by_groups(grouped_linear, **arguments)


def moe_backward(grad_out: Tensor, _out: Tensor, *arguments: Tensor) -> tuple[Tensor | None, ...]:
    """The forward pass again and its gradients, with all nine products on grouped_linear's kernels."""
    from tilebook import ops

    again = torch.is_grad_enabled()  # for a higher derivative
    with torch.enable_grad():
        own = [t.view_as(t) if again and t.requires_grad else t.detach() for t in arguments]
        floats = [t.requires_grad_() for t in own if t.is_floating_point()]
        out = by_groups(ops.grouped_linear, *own)
    grad_x, *others = torch.autograd.grad(out, floats, grad_out, create_graph=again, materialize_grads=True)
    return grad_x, None, *others


def summed_terms(c: Comparison) -> Tensor:
    return grouped_linear(c.arguments["x"].float().abs(), c.arguments["weight"].float().abs(), c.arguments["ends"])


def four_sizes(shape: Shape, form: str) -> Shape:
    if len(shape) != 4:
        raise ArgumentError(f"expected a shape of {form}, got {len(shape)} size(s)")
    return shape


def random_weight(groups: int, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    limit = (3 / max(inputs, 1)) ** 0.5
    return torch.empty(groups, outputs, inputs, dtype=dtype).uniform_(-limit, limit)


def grouped_example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    """A shape is TOKENSxGROUPSxINPUTSxOUTPUTS. The rows are cut at random places, so the groups are very uneven."""
    tokens, groups, inputs, outputs = four_sizes(shape, "TOKENSxGROUPSxINPUTSxOUTPUTS, such as 512x8x1024x2048")
    ends = torch.randint(tokens + 1, (groups,), dtype=int32).sort().values
    ends[-1:] = tokens
    x = (torch.randn(tokens, inputs) + 0.5).to(dtype)
    return {"x": x, "weight": random_weight(groups, outputs, inputs, dtype), "ends": ends}


def moe_example(shape: Shape, dtype: torch.dtype, k: int = 2, packed: bool = False) -> dict[str, Any]:
    """A shape is TOKENSxEXPERTSxHIDDENxINNER. If `packed`, gate and up are halves of one tensor, as in transformers."""
    tokens, experts, hidden, inner = four_sizes(shape, "TOKENSxEXPERTSxHIDDENxINNER, such as 16x8x1024x512")
    weights, ids = torch.randn(tokens, experts).softmax(-1).topk(min(k, experts))
    both = random_weight(experts, 2 * inner, hidden, dtype).tensor_split(2, 1)
    gate, up = both if packed else (half.contiguous() for half in both)
    return {
        "x": (torch.randn(tokens, hidden) + 0.5).to(dtype),
        "ids": ids.int(),
        "weights": (weights / weights.sum(-1, keepdim=True)).to(dtype),
        "gate_weight": gate,
        "up_weight": up,
        "down_weight": random_weight(experts, hidden, inner, dtype),
    }


def grouped_bytes(x: Tensor, weight: Tensor, ends: Tensor) -> int:
    """The weight of an empty group is never read."""
    used = sum(size > 0 for size in sizes_of(ends, len(x))[:-1])
    return x.nbytes + (used * math.prod(weight.shape[1:]) + len(x) * weight.shape[1]) * x.itemsize


def moe_bytes(x: Tensor, ids: Tensor, weights: Tensor, gate_weight: Tensor, **_: Any) -> int:
    used = len(ids[ids >= 0].unique())
    return 2 * x.nbytes + ids.nbytes + weights.nbytes + 3 * used * math.prod(gate_weight.shape[1:]) * x.itemsize


def some_skipped(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    """Every third choice is skipped, and all of the first token's. Their weights are rubbish."""
    named = moe_example(shape, dtype, k=4)
    skipped = (torch.arange(named["ids"].numel()) % 3 == 0).view(named["ids"].shape)
    skipped[:1] = True
    ids, weights = named["ids"].masked_fill(skipped, -1), named["weights"].masked_fill(skipped, math.nan)
    return named | {"ids": ids, "weights": weights}


def two_axes(tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (2, -1))


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
BF16_FIRST, FP16_FIRST = (bfloat16, float16, float32), (float16, bfloat16, float32)
GROUPED_CASES = [
    # Groups of 0, 1, 530, 0, 40 and 0 rows, and 29 rows in none.
    Case("awkward", (600, 6, 75, 50), ends=[0, 1, 531, 531, 571, 571], dtypes=BF16_FIRST, quick=True),
    Case("empty_group", (3, 3, 16, 32), ends=[2, 2, 3], dtypes=[float32], **IN_EMU),
    Case("one_takes_all", (300, 9, 40, 290), ends=[0] * 4 + [300] * 5, dtypes=[float16], **IN_EMU),
    Case("all_empty", (5, 2, 8, 8), ends=[0, 0], dtypes=[float32], **IN_EMU),
    Case("one_of_each", (1, 1, 1, 1), dtypes=[float32], **IN_EMU),
    Case("many_groups", (200, 384, 24, 16), dtypes=[bfloat16]),
    Case("no_groups", (5, 0, 8, 8), **IN_EMU),
    Case("no_inputs", (5, 2, 0, 8), **IN_EMU),
    Case("no_outputs", (5, 2, 8, 0)),
    Case("olmoe", (300, 4, 2048, 1024), dtypes=[bfloat16]),
]
FORWARD: dict[str, Any] = {"check_gradients": False}
MOE_CASES = [
    Case("awkward", (70, 7, 75, 50), example=some_skipped, dtypes=BF16_FIRST, quick=True, **FORWARD),
    Case("gradients", (20, 5, 24, 40), example=some_skipped, dtypes=[float32], **IN_EMU),
    Case("packed", (6, 4, 32, 48), packed=True, x=two_axes, ids=two_axes, weights=two_axes, dtypes=[float16], **IN_EMU),
    Case("fp32_weights", (9, 4, 32, 16), weights=lambda w: w.float() + 1e-3, dtypes=[bfloat16], **FORWARD, **IN_EMU),
    # Each token also names that expert twice.
    Case("one_takes_all", (150, 6, 16, 300), ids=lambda ids: ids * 0 + 4, dtypes=[float16], **FORWARD, **IN_EMU),
    Case("all_skipped", (5, 3, 16, 16), ids=lambda ids: -1 - ids, dtypes=[float32], **FORWARD, **IN_EMU),
    Case("one_of_each", (1, 1, 1, 1), dtypes=[float32], **FORWARD, **IN_EMU),
    Case("many_experts", (20, 384, 32, 16), k=8, dtypes=[bfloat16], **FORWARD),
    Case("many_tokens", (4200, 5, 16, 16), k=4, dtypes=[float16], **FORWARD),
    Case("no_choices", (5, 3, 8, 8), k=0, **IN_EMU),
    Case("no_experts", (5, 0, 8, 8)),
    Case("no_hidden", (5, 3, 0, 8)),
    Case("no_inner", (5, 3, 8, 0), **IN_EMU),
    Case("qwen3", (8, 8, 2048, 768), packed=True, dtypes=[bfloat16], **FORWARD),
]

GROUPED_LINEAR = Operator(
    name="grouped_linear",
    infer=infer_grouped_linear,
    reference=grouped_linear,
    bound=cancelling(summed_terms),
    backward=Backward(of=("x", "weight")),
    example=grouped_example,
    cases=GROUPED_CASES,
    benchmarks=[Case("prefill", (2048, 8, 4096, 4096), dtypes=[bfloat16], only="ascend", **FORWARD)],
    flops=lambda x, weight, **_: 2 * x.numel() * weight.shape[1],
    least_bytes=grouped_bytes,
    check_values=check_ends,
    autocast="lower",
)
MOE = Operator(
    name="moe",
    infer=infer_moe,
    reference=moe,
    bound=like_pytorch,
    backward=moe_backward,
    example=moe_example,
    cases=MOE_CASES,
    benchmarks=[
        Case("decode", (16, 64, 2048, 1024), k=8, packed=True, dtypes=[bfloat16], only="ascend", **FORWARD),
        Case("prefill", (2048, 64, 2048, 1024), k=8, packed=True, dtypes=[bfloat16], only="ascend", **FORWARD),
    ],
    flops=lambda ids, gate_weight, **_: 6 * ids.numel() * math.prod(gate_weight.shape[1:]),
    least_bytes=moe_bytes,
    check_values=check_ids,
    autocast="lower",
    sharding=Sharding.rows("x", "ids", "weights"),
)
