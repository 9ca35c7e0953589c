"""The contract of attention: softmax(q kᵀ * scale) v, for each head, on [batch, seq, heads, dim]."""

import functools
import math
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
    require_choice,
    require_int,
    require_like,
    require_number,
    require_tensor,
    ulp,
)

LARGEST_HEAD = 256
SMALLEST_WEIGHT = 2.0**-149  # that fp32 holds


# EDIT: the arguments, their checks and the output's shape.
def infer(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None, window: int | None = None
) -> Tensor:
    require_tensor("q", q)
    if q.dim() != 4 or not 0 < q.shape[3] <= LARGEST_HEAD:
        raise ArgumentError(
            f"q: expected shape [batch, seq, heads, dim] with dim from 1 to {LARGEST_HEAD}, got {list(q.shape)}"
        )
    batch, _, heads, dim = q.shape
    require_like("k", k, q)
    if k.dim() != 4 or k.shape[0] != batch or k.shape[3] != dim:
        raise ArgumentError(f"k: expected shape [{batch}, seq, kv_heads, {dim}], got {list(k.shape)}")
    if heads and (k.shape[2] == 0 or heads % k.shape[2]):
        raise ArgumentError(
            f"k: expected a number of heads that divides q's {heads}, got {k.shape[2]}. "
            "If the heads come before the sequence, pass .transpose(1, 2)"
        )
    require_like("v", v, q, k.shape)
    require_choice("causal", causal, (False, True))
    if scale is not None:
        require_number("scale", scale)
        if not abs(scale) <= torch.finfo(float32).max:
            raise ArgumentError(f"scale: expected a number that is finite in fp32, got {scale}")
    if window is not None:
        require_int("window", window)
        if window < 1:
            raise ArgumentError(f"window: expected 1 or more, as it counts the query's own key, or None, got {window}")
        if not causal:
            raise ArgumentError("window: it needs causal=True, as it ends at the query's own key")
    return q.new_empty(q.shape)


def keeps(q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """For the backward: the result, and for each query the log of its total of exp(score)."""
    return q.new_empty(q.shape), q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=float32)


def visible(q: Tensor, k: Tensor, causal: bool, window: int | None) -> Tensor:
    """[queries, keys]. A causal mask is aligned to the last key: that is the last query's own."""
    seen, shift = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device), k.shape[1] - q.shape[1]
    seen = seen.tril(shift) if causal else seen
    return seen if window is None else seen.triu(shift - min(window, k.shape[1]) + 1)


def for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[2] // max(x.shape[2], 1), 2)


# EDIT: the reference.
def weights_of(q: Tensor, k: Tensor, causal: bool, scale: float | None, window: int | None) -> Tensor:
    """[batch, heads, queries, keys]. Those of a query that sees no key are 0."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q * scale_of(q, scale), for_each_head(k, q))
    seen = visible(q, k, causal, window)
    sees_any = seen.any(-1, keepdim=True)  # a softmax over no keys would be NaN, and so would its gradient
    return scores.masked_fill_(sees_any & ~seen, -math.inf).softmax(-1).masked_fill(~sees_any, 0.0)


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None = None) -> Tensor:
    out = torch.einsum("bhqk,bkhd->bqhd", weights_of(q, k, causal, scale, window), for_each_head(v, q))
    return out.where(visible(q, k, causal, window).any(-1)[:, None, None], 0.0)  # whatever v holds


def eager(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None = None) -> Tensor:
    """PyTorch's `is_causal` is aligned to the first key, so it serves only for equal lengths."""
    mask = visible(q, k, causal, window) if window or (causal and q.shape[1] != k.shape[1]) else None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def weight_error(q: Tensor, k: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """Relative, for each query. A weight is rounded for the cube unit, and carries the fp32 noise of its score."""
    score = q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).max() * abs(scale_of(q, scale))
    return torch.finfo(dtype).eps / 2 + 2e-6 + 2e-7 * score


def bound(c: Comparison) -> str | None:
    """1 ULP, and what small relative errors in the weights do to the terms of each sum."""
    if not c.got.numel() or not c.arguments["k"].numel():
        return c.within(0.0, "the exact value")
    q, k, v = (c.arguments[name].float().nan_to_num(0.0, 0.0, 0.0) for name in "qkv")
    causal, scale, window = (c.arguments[name] for name in ("causal", "scale", "window"))
    terms = reference(q, k, v.abs(), causal, scale, window)
    allowed = ulp(c.rounded, c.dtype) + weight_error(q, k, scale, c.dtype) * terms
    return c.within(allowed, "1 ULP and the rounding of the weights")


def gradient_bound(of: str, c: Comparison) -> str | None:
    """As `bound`. The gradient of a score is rounded too, and is a difference, one side of which is the rounded result.

    FlashAttention has the same three errors. In fp16, a tiny weight or gradient also loses up to half a subnormal.
    """
    if not c.arguments["q"].numel() or not c.arguments["k"].numel():
        return c.within(0.0, "the exact value")
    q, k, v, grad = (c.arguments[name].float().nan_to_num(0.0, 0.0, 0.0) for name in ("q", "k", "v", "grad_out"))
    causal, scale, window = (c.arguments[name] for name in ("causal", "scale", "window"))
    weights, info = weights_of(q, c.arguments["k"].float(), causal, scale, window).nan_to_num(0.0), torch.finfo(c.dtype)
    errors = weights * weight_error(q, k, scale, c.dtype).transpose(1, 2) + SMALLEST_WEIGHT
    if of != "v":
        grad_weights = torch.einsum("bqhd,bkhd->bhqk", grad, for_each_head(v, q))
        sizes = torch.einsum("bqhd,bkhd->bhqk", grad.abs(), for_each_head(v, q).abs())
        delta, delta_size = ((weights * x).sum(-1, keepdim=True) for x in (grad_weights, sizes))
        errors = errors * ((grad_weights - delta).abs() + 2 * delta_size) + 2e-6 * weights * sizes
    errors = visible(q, k, causal, window) * (errors + info.smallest_normal * info.eps / 2)
    if of == "q":
        allowed = torch.einsum("bhqk,bkhd->bqhd", errors, for_each_head(k, q).abs())
    else:
        allowed = torch.einsum("bhqk,bqhd->bkhd", errors, (q if of == "k" else grad).abs())
        allowed = allowed.unflatten(2, (k.shape[2], -1)).sum(3)
    allowed *= 1.0 if of == "v" else abs(scale_of(q, scale))
    return c.within(ulp(c.rounded, c.dtype) + allowed, "1 ULP and the rounding of its terms")


def example(shape: Shape, dtype: torch.dtype, keys: int | None = None, kv_heads: int | None = None) -> dict[str, Any]:
    """`shape` is q's. Its scores are spread widely, so that a few keys decide each result and a lost one shows."""
    if len(shape) != 4:
        raise ArgumentError(f"attention: expected a shape of batch x seq x heads x dim, got {list(shape)}")
    batch, queries, heads, dim = shape
    kv_shape = batch, queries if keys is None else keys, heads if kv_heads is None else kv_heads, dim
    return {
        name: x.to(dtype) for name, x in zip("qkv", (3 * torch.randn(shape), *torch.randn(2, *kv_shape)), strict=True)
    }


def flops(q: Tensor, k: Tensor, causal: bool, window: int | None, **_: Any) -> int:
    queries, keys = q.shape[1], k.shape[1]

    def up_to(last: int) -> int:
        """The pairs under a causal mask whose last query sees that many keys."""
        seeing = max(min(queries, last), 0)
        return seeing * last - math.comb(seeing, 2)

    pairs = up_to(keys) - up_to(keys - (window or keys)) if causal else queries * keys
    return 4 * pairs * q.shape[0] * q.shape[2] * q.shape[3]


def growing(k: Tensor) -> Tensor:
    """Each key is larger than the one before, so that blocks have very different top scores."""
    return k * torch.linspace(0.1, 40, k.shape[1], device=k.device)[:, None, None].to(k.dtype)


def switched_off(k: Tensor) -> Tensor:
    """Against queries of ones, all but the last 100 keys score -inf. That is more than a block of them."""
    k = k.clone()
    k[:, :-100, :, 0] = -math.inf
    return k


HALF_FIRST = (float16, bfloat16, float32)
# The scores' sums are exact in fp32. At this size, one rounding would move a weight by more than sim allows.
FAR_BELOW_ZERO: dict[str, Any] = {"q": lambda q: q * 0 + 256, "k": lambda k: (k * 8).round() / 1024 - 256}
MINUS_INF: dict[str, Any] = {"keys": 2200, "q": torch.ones_like, "k": switched_off}
IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
SERVING: dict[str, Any] = {"only": "ascend", "check_gradients": False}

# EDIT: the cases. The quick ones make the default run.
CASES = [
    Case("prefill", (1, 150, 2, 24), keys=171, kv_heads=1, causal=True, dtypes=HALF_FIRST, quick=True),
    Case("prompt", (2, 45, 2, 16), causal=True, **IN_EMU),
    Case("no_mask_top_changes", (1, 20, 1, 16), keys=110, k=lambda k: growing(k).roll(55, 1), **IN_EMU),
    Case("more_queries_than_keys", (2, 70, 2, 8), keys=37, causal=True, **IN_EMU),
    Case("few_keys", (1, 5, 1, 8), keys=2),
    Case("top_rises", (1, 40, 1, 16), keys=110, causal=True, k=growing, **IN_EMU),
    Case("top_falls", (1, 40, 1, 16), keys=110, causal=True, k=lambda k: growing(k).flip(1), **IN_EMU),
    Case("far_below_zero", (1, 20, 1, 8), keys=70, causal=True, **FAR_BELOW_ZERO, **IN_EMU),
    Case("no_mask_far_below_zero", (1, 3, 1, 8), keys=70, **FAR_BELOW_ZERO),
    Case("minus_inf", (1, 3, 1, 8), causal=True, **MINUS_INF),
    Case("no_mask_minus_inf", (1, 3, 1, 8), **MINUS_INF),
    Case("one_left_over", (1, 33, 1, 8), causal=True, **IN_EMU),
    Case("no_mask_one_left_over", (1, 33, 1, 8), **IN_EMU),
    Case("narrow_window", (1, 140, 2, 8), keys=190, kv_heads=1, causal=True, window=21, **IN_EMU),
    Case("wide_window", (1, 90, 1, 8), causal=True, window=67, **IN_EMU),
    Case("window_of_one", (2, 19, 1, 8), keys=17, causal=True, window=1),
    Case("long_window", (1, 300, 1, 16), keys=2900, causal=True, window=1700, dtypes=[float32]),
    Case("no_keys", (2, 3, 2, 8), keys=0, **IN_EMU),
    Case("no_queries", (2, 0, 2, 8), keys=3),
    Case("empty_batch", (0, 3, 2, 8)),
    Case("one_number", (1, 1, 1, 1)),
    Case("largest_head", (1, 19, 2, 256), keys=530, kv_heads=1, causal=True),
    Case("strided", (2, 20, 2, 32), causal=True, k=lambda k: k[:1].expand_as(k), v=lambda v: v.mT.contiguous().mT),
    Case("long", (1, 1100, 16, 256), kv_heads=4, causal=True, dtypes=[bfloat16]),
]
BENCHMARKS = [
    Case("llama_prefill", (4, 1024, 32, 128), kv_heads=8, causal=True, dtypes=[float16], only="ascend", cann_us=389.7),
    Case("llama_decode", (16, 1, 32, 128), keys=2048, kv_heads=8, dtypes=[float16], cann_us=146.1, **SERVING),
    Case("mha_decode", (32, 1, 32, 128), keys=512, dtypes=[bfloat16], cann_us=272.3, **SERVING),
    Case("mha_two_queries", (60, 2, 32, 128), keys=512, causal=True, dtypes=[float16], cann_us=439.4, **SERVING),
    Case("window", (1, 4096, 4, 128), kv_heads=1, causal=True, window=256, dtypes=[float16], only="ascend"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=eager,
    bound=bound,
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    flops=flops,
    backward=Backward(of=("q", "k", "v"), keeps=keeps, bound=[functools.partial(gradient_bound, of) for of in "qkv"]),
    autocast="lower",
    sharding=Sharding.batch("q", "k", "v"),
)
