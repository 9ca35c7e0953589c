"""The contract of attention over packed sequences, on [tokens, heads, dim].

Sequence i has the queries from cu_seqlens_q[i] up to cu_seqlens_q[i + 1], and its keys likewise. Later rows give 0.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int32

from tilebook.spec import (
    ArgumentError,
    Backward,
    Case,
    Comparison,
    Operator,
    Shape,
    require_choice,
    require_indices,
    require_int,
    require_like,
    require_number,
    require_tensor,
    ulp,
)

LARGEST_HEAD = 512
SMALLEST_WEIGHT = 2.0**-149  # that fp32 holds


# EDIT: the arguments, their checks and the output's shape.
def infer(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, causal: bool = False,
    scale: float | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    require_tensor("q", q)
    if q.dim() != 3 or not 0 < q.shape[2] <= LARGEST_HEAD:
        raise ArgumentError(
            f"q: expected shape [tokens, heads, dim] with dim from 1 to {LARGEST_HEAD}, got {list(q.shape)}"
        )
    _, heads, dim = q.shape
    require_like("k", k, q)
    if k.dim() != 3 or k.shape[2] != dim or (heads and (k.shape[1] == 0 or heads % k.shape[1])):
        raise ArgumentError(
            f"k: expected shape [tokens, kv_heads, {dim}], where kv_heads divides {heads}, got {list(k.shape)}"
        )
    require_like("v", v, q, k.shape)
    require_like("cu_seqlens_q", cu_seqlens_q, q.new_empty(0, dtype=int32))
    if cu_seqlens_q.dim() != 1 or not cu_seqlens_q.shape[0]:
        raise ArgumentError(f"cu_seqlens_q: expected shape [sequences + 1], got {list(cu_seqlens_q.shape)}")
    require_like("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q, cu_seqlens_q.shape)
    require_choice("causal", causal, (False, True))
    if scale is not None:
        require_number("scale", scale)
        if not abs(scale) <= torch.finfo(float32).max:
            raise ArgumentError(f"scale: expected a number that is finite in fp32, got {scale}")
    if window is not None:
        require_int("window", window)
        if window < 1 or not causal:
            raise ArgumentError(f"window: expected None, or 1 or more with causal=True, got {window} with {causal=}")
    return q.new_empty(q.shape)


def check_offsets(q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **_: Any) -> None:
    for name, offsets, tokens in ("cu_seqlens_q", cu_seqlens_q, len(q)), ("cu_seqlens_k", cu_seqlens_k, len(k)):
        require_indices(name, offsets, tokens + 1)
        fix = "Pass the running total of the lengths, with a 0 in front."
        if offsets[0]:
            raise ArgumentError(f"{name}[0]: expected 0, got {int(offsets[0])}. {fix}")
        for at, (before, found) in enumerate(itertools.pairwise(offsets.tolist()), 1):
            if found < before:
                raise ArgumentError(f"{name}[{at}]: expected at least the {before} before it, got {found}. {fix}")


def keeps(q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """For the backward: the result, and for each query the log of its total of exp(score)."""
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=float32)


def sequences(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, causal: bool, window: int | None, **_: Any
) -> Iterator[tuple[slice, slice, Tensor]]:
    """The rows of its queries that see a key, those of its keys, and which query sees which key."""
    for (start, stop), rows in zip(
        *(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True
    ):
        keys = rows[1] - rows[0]
        queries = min(stop - start, keys) if causal else stop - start  # the mask is aligned to the last key
        if queries and keys:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=cu_seqlens_q.device)
            seen = seen.tril(keys - queries).triu(keys - queries - min(window or keys, keys) + 1) if causal else seen
            yield slice(stop - queries, stop), slice(*rows), seen


def for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1)


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[2] ** -0.5 if scale is None else scale


# EDIT: the reference.
def weights_of(q: Tensor, k: Tensor, seen: Tensor, scale: float | None) -> Tensor:
    """Of one sequence, as [heads, queries, keys]."""
    scores = torch.einsum("qhd,khd->hqk", q * scale_of(q, scale), for_each_head(k, q))
    return scores.masked_fill(~seen, -math.inf).softmax(-1)


def reference(q: Tensor, k: Tensor, v: Tensor, scale: float | None, **given: Any) -> Tensor:
    out = torch.zeros_like(q) + sum(x[:0].sum() for x in (q, k, v))  # so that each has a gradient, if only of 0
    for own, theirs, seen in sequences(**given):
        weights = weights_of(q[own], k[theirs], seen, scale)
        out[own] = torch.einsum("hqk,khd->qhd", weights, for_each_head(v[theirs], q))
    return out


def allowance(of: str, c: Comparison) -> Tensor:
    """What rounding does to the terms of `out`, or of a gradient. attention's spec explains each part."""
    given, info, scale = c.arguments, torch.finfo(c.dtype), c.arguments["scale"]
    allowed = torch.zeros_like(c.reference, dtype=float32)
    for own, theirs, seen in sequences(**given):
        q, k, v = given["q"][own].float(), given["k"][theirs].float(), for_each_head(given["v"][theirs], given["q"])
        weights, finite_k = weights_of(q, k, seen, scale), for_each_head(k, q).nan_to_num(0.0, 0.0, 0.0)
        score = q.norm(dim=-1).T[..., None] * finite_k.norm(dim=-1).max() * abs(scale_of(q, scale))
        errors = weights * (info.eps / 2 + 2e-6 + 2e-7 * score) + SMALLEST_WEIGHT
        if of == "out":
            allowed[own] = torch.einsum("hqk,khd->qhd", errors, v.float().abs())
            continue
        grad = given["grad_out"][own].float()
        if of != "v":
            grad_weights = torch.einsum("qhd,khd->hqk", grad, v.float())
            sizes = torch.einsum("qhd,khd->hqk", grad.abs(), v.float().abs())
            delta, delta_size = ((weights * x).sum(-1, keepdim=True) for x in (grad_weights, sizes))
            errors = errors * ((grad_weights - delta).abs() + 2 * delta_size) + 2e-6 * weights * sizes
        errors = seen * (errors + info.smallest_normal * info.eps / 2) * (1 if of == "v" else abs(scale_of(q, scale)))
        if of == "q":
            allowed[own] = torch.einsum("hqk,khd->qhd", errors, finite_k.abs())
        else:
            each = torch.einsum("hqk,qhd->khd", errors, (q if of == "k" else grad).abs())
            allowed[theirs] = each.unflatten(1, (k.shape[1], -1)).sum(2)
    return allowed.nan_to_num(0.0)


def bound(of: str, c: Comparison) -> str | None:
    allowed = allowance(of, c) if c.arguments["q"].numel() else 0.0
    return c.within(ulp(c.rounded, c.dtype) + allowed, "1 ULP and the rounding of its terms")


def example(
    shape: Shape, dtype: torch.dtype, kv_heads: int | None = None, queries: Sequence[int] = (), keys: Sequence[int] = ()
) -> dict[str, Any]:
    """The shape is TOKENSxSEQUENCESxHEADSxDIM. The tokens are cut at random places, unless lengths are given."""
    if len(shape) != 4:
        raise ArgumentError(f"expected a shape of tokens x sequences x heads x dim, got {list(shape)}")
    tokens, count, heads, dim = shape
    cuts = sorted(torch.randint(tokens + 1, (max(count - 1, 0),), device="cpu").tolist()) + [tokens] * (count > 0)
    q_ends = [min(end, tokens) for end in itertools.accumulate(queries)] or cuts
    k_ends = list(itertools.accumulate(keys)) or q_ends
    k, v = torch.randn(2, k_ends[-1] + 3 if keys else tokens, kv_heads or heads, dim).to(dtype)
    offsets = [torch.tensor([0, *ends], dtype=int32) for ends in (q_ends, k_ends)]
    q = (3 * torch.randn(tokens, heads, dim)).to(dtype)  # so that a few keys decide each result, and a lost one shows
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}


def flops(q: Tensor, **given: Any) -> int:
    return 4 * sum(int(seen.sum()) for *_, seen in sequences(**given)) * q.shape[1] * q.shape[2]


IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
# A sequence with no queries, one with no keys, one with more queries than keys, and rows that are in no sequence.
RAGGED: dict[str, Any] = {"queries": (37, 0, 5, 1, 20), "keys": (70, 9, 0, 41, 3), "kv_heads": 1}

# EDIT: the cases. The quick ones make the default run.
CASES = [
    Case("ragged", (67, 5, 2, 24), causal=True, dtypes=(float16, bfloat16, float32), quick=True, **RAGGED),
    Case("no_mask", (67, 5, 2, 8), scale=-0.3, dtypes=(float32, bfloat16), **RAGGED, **IN_EMU),
    Case("window", (67, 5, 2, 8), causal=True, window=11, dtypes=(float32, float16), **RAGGED, **IN_EMU),
    Case("all_empty", (3, 2, 2, 8), queries=(0, 0), dtypes=[float32], **IN_EMU),
    Case("one_number", (1, 1, 1, 1), dtypes=[float32]),
    Case("long_window", (300, 1, 1, 16), keys=[2000], causal=True, window=1100, dtypes=[float32]),
    Case("largest_head", (40, 2, 2, 512), queries=(30, 10), keys=(600, 10), causal=True, dtypes=[float32]),
    Case("documents", (1400, 3, 8, 128), queries=(1100, 1, 299), kv_heads=2, causal=True, dtypes=[bfloat16]),
]
BENCHMARKS = [Case("packed", (4096, 6, 8, 128), kv_heads=2, causal=True, dtypes=[float16], only="ascend")]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    bound=functools.partial(bound, "out"),
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    flops=flops,
    check_values=check_offsets,
    backward=Backward(of=("q", "k", "v"), keeps=keeps, bound=[functools.partial(bound, of) for of in "qkv"]),
    autocast="lower",
)
