"""The contract of rotary position embedding: each pair of a head's columns is turned by its position's angle."""

from typing import Any

import torch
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
    require_like,
    require_tensor,
)


# EDIT: the arguments, their checks and the outputs' shapes.
def infer(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    require_tensor("q", q)
    if q.dim() != 4:
        raise ArgumentError(f"q: expected shape [batch, seq, heads, dim], got {list(q.shape)}")
    batch, seq, _, dim = q.shape
    require_like("k", k, q)
    if k.dim() != 4 or (k.shape[0], k.shape[1], k.shape[3]) != (batch, seq, dim):
        raise ArgumentError(f"k: expected shape [{batch}, {seq}, heads, {dim}], got {list(k.shape)}")
    require_like("cos", cos, q, or_fp32=True)
    if cos.shape[:-1] not in ((seq,), (1, seq), (batch, seq)) or 2 * cos.shape[-1] > dim:
        raise ArgumentError(
            f"cos: expected shape [{seq}, pairs] or [{batch}, {seq}, pairs] with at most {dim // 2} pairs, got "
            f"{list(cos.shape)}. Of a table that holds each angle twice, pass the first half."
        )
    require_like("sin", sin, cos, cos.shape)
    require_choice("interleaved", interleaved, (False, True))
    return q.new_empty(q.shape), k.new_empty(k.shape)


# EDIT: the formula.
def turned(x: Tensor, cos: Tensor, sin: Tensor, other_sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin, other_sin = (table.unsqueeze(-2) for table in (cos, sin, other_sin))
    a, b = (
        x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(-1 if interleaved else -2)
    )
    both = torch.stack([a * cos + b * other_sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([both.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return turned(q, cos, sin, -sin, interleaved), turned(k, cos, sin, -sin, interleaved)


def bounds(*names: str) -> list[Any]:
    """Each result is the sum of two products, which may cancel."""

    def bound(name: str) -> Any:
        def terms(c: Comparison) -> Tensor:
            x, cos, sin = (c.arguments[each].double().abs() for each in (name, "cos", "sin"))
            return turned(x, cos, sin, sin, c.arguments["interleaved"])

        return cancelling(terms)

    return [bound(name) for name in names]


def example(
    shape: Shape, dtype: torch.dtype, kv_heads: int | None = None, pairs: int | None = None, per_batch: bool = False
) -> dict[str, Any]:
    batch, seq, heads, dim = shape
    pairs = dim // 2 if pairs is None else pairs
    positions = torch.randint(5000, (batch, seq) if per_batch else (seq,))
    angles = positions[..., None] * 100.0 ** -(torch.arange(pairs) / max(pairs, 1))
    return {
        "q": torch.randn(shape).to(dtype),
        "k": torch.randn(batch, seq, heads if kv_heads is None else kv_heads, dim).to(dtype),
        "cos": angles.cos(),
        "sin": angles.sin(),
    }


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


# EDIT: the cases. A shape is q's. The quick ones make the default run.
HALF_FIRST = (float16, bfloat16, float32)
QUICK_IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("grouped_heads", (2, 37, 3, 32), kv_heads=1, dtypes=HALF_FIRST, quick=True),
    Case("interleaved_part", (3, 7, 2, 48), kv_heads=1, pairs=16, per_batch=True, interleaved=True, **QUICK_IN_EMU),
    Case("odd_part", (2, 9, 3, 27), pairs=5, per_batch=True, **QUICK_IN_EMU),
    Case("16_bit_tables", (1, 20, 4, 32), cos=Tensor.bfloat16, sin=Tensor.bfloat16, dtypes=[bfloat16]),
    Case("decode", (70, 1, 4, 128), kv_heads=2, per_batch=True),
    Case("many_heads", (1, 3, 66, 192), kv_heads=1, pairs=32, dtypes=[bfloat16]),
    Case("heads_first", (2, 5, 3, 16), q=heads_first, k=heads_first, **QUICK_IN_EMU),
    Case("strided_tables", (2, 8, 2, 16), cos=Tensor.t, sin=Tensor.t, **QUICK_IN_EMU),
    Case("no_pairs", (2, 3, 2, 8), pairs=0, **QUICK_IN_EMU),
    Case("no_k", (2, 3, 2, 8), kv_heads=0, **QUICK_IN_EMU),
    Case("no_q", (2, 3, 0, 8), kv_heads=2, **QUICK_IN_EMU),
    Case("empty", (2, 0, 2, 8)),  # no tokens, in a batch that is not empty
    Case("llama", (1, 1000, 32, 128), kv_heads=8, dtypes=[bfloat16], check_gradients=False),
]


def cut_by_sequence(axis: int, cos: Tensor, q: Tensor, **_: object) -> list[str]:
    """The tables are cut too, unless all the sequences share them."""
    tables = ["cos", "sin"] if cos.dim() == 3 and len(cos) == len(q) else []
    return ["q", "k", *tables] if axis == 0 else []


OPERATOR = Operator(
    infer=infer,
    reference=reference,
    outputs=("q", "k"),
    bound=bounds("q", "k"),
    example=example,
    cases=CASES,
    benchmarks=[
        Case("prefill", (16, 512, 16, 128), dtypes=[float16], only="ascend", cann_us=89.6),
        Case("prefill_interleaved", (16, 512, 16, 128), dtypes=[float16], only="ascend", interleaved=True),
    ],
    backward=Backward(
        of=("q", "k"),
        bound=bounds("grad_q", "grad_k"),
        least_bytes=lambda q, k, cos, **_: 2 * (q.nbytes + k.nbytes + cos.nbytes),
    ),
    sharding=Sharding(cut_by_sequence),
    flops=lambda q, k, **_: 3 * (q.numel() + k.numel()),
)
