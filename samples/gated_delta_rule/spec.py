"""The contract of the gated delta rule. For each token: S = exp(g) S; S += beta k (v - kᵀS)ᵀ; out = scale qᵀS."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    ArgumentError,
    Case,
    Comparison,
    Operator,
    Shape,
    Sharding,
    cancelling,
    require_like,
    require_number,
    require_tensor,
)

LARGEST_HEAD = 256


# EDIT: the arguments, their checks and the outputs' shapes.
def infer(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    for name, x in ("q", q), ("v", v):
        require_tensor(name, x)
        if x.dim() != 4 or not 0 < x.shape[3] <= LARGEST_HEAD:
            raise ArgumentError(
                f"{name}: expected shape [batch, seq, heads, dim] with dim from 1 to {LARGEST_HEAD}, "
                f"got {list(x.shape)}"
            )
    (batch, seq, k_heads, k_dim), (heads, v_dim) = q.shape, v.shape[2:]
    require_like("k", k, q, q.shape)
    require_like("v", v, q, (batch, seq, heads, v_dim))
    if heads != k_heads and (not 0 < k_heads < heads or heads % k_heads):
        raise ArgumentError(f"v: expected a number of heads that is a multiple of q's {k_heads}, got {heads}")
    require_like("g", g, q, (batch, seq, heads), or_fp32=True)
    require_like("beta", beta, q, (batch, seq, heads), or_fp32=True)
    new_state = q.new_empty((batch, heads, k_dim, v_dim), dtype=float32)
    if state is not None:
        require_tensor("state", state, [float32])
        require_like("state", state, new_state, new_state.shape)
    if scale is not None:
        require_number("scale", scale)
        if not abs(scale) <= torch.finfo(float32).max:
            raise ArgumentError(f"scale: expected a number that is finite in fp32, got {scale}")
    return v.new_empty(v.shape), new_state


def reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Token by token, in fp32 or wider. Gradients come from it too."""
    dtype, wide = v.dtype, torch.promote_types(v.dtype, float32)
    q, k, v, g, beta = (x.to(wide) for x in (q, k, v, g, beta))
    q, k = for_each_head(q * scale_of(q, scale), v), for_each_head(k, v)
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if state is None else state.to(wide, copy=True)
    out = [v[:, :0]]
    for t in range(v.shape[1]):
        key, query, value = (x[:, t, :, None] for x in (k, q, v))  # each is a row
        # EDIT: the recurrence.
        state = state * g[:, t, :, None, None].exp()
        change = (value - key @ state) * beta[:, t, :, None, None]
        state = torch.addcmul(state, key.mT, change)
        out.append((query @ state).transpose(1, 2))
    return torch.cat(out, 1).to(dtype), state


def for_each_head(x: Tensor, v: Tensor) -> Tensor:
    """A head of q or k serves several heads of v in a row."""
    return x.repeat_interleave(v.shape[2] // max(x.shape[2], 1), 2)


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def column_lengths(c: Comparison) -> Tensor:
    """[batch, 1 + seq, heads, v dim]: how long each column of the state would be by now, if no write cancelled another.

    Rounding errors are in proportion to that. It decays as the state does, so a faded state is held to its own size.
    """
    k, v, g, beta = (c.arguments[name].double() for name in ("k", "v", "g", "beta"))
    state = c.arguments["state"]
    written = (for_each_head(k, v).norm(dim=-1, keepdim=True) * beta[..., None] * v).square()
    squares = [written[:, :0].sum(1) if state is None else state.double().square().sum(2)]
    for t in range(v.shape[1]):
        squares.append(squares[-1] * (2 * g[:, t, :, None]).exp() + written[:, t])
    return torch.stack(squares, 1).sqrt()


def terms_of_out(c: Comparison) -> Tensor:
    q, v = c.arguments["q"].double(), c.arguments["v"]
    length = for_each_head(q, v).norm(dim=-1, keepdim=True) * abs(scale_of(q, c.arguments["scale"]))
    return torch.maximum(length * column_lengths(c)[:, 1:], c.reference.abs())


def terms_of_state(c: Comparison) -> Tensor:
    return torch.maximum(column_lengths(c)[:, -1, :, None], c.reference.abs())


def example(shape: Shape, dtype: torch.dtype, group: int = 1, v_dim: int | None = None) -> dict[str, Any]:
    """The shape is BATCHxSEQxHEADSxDIM. As in Qwen3-Next, q and k have length 1, and g is fp32."""
    batch, seq, heads, dim = shape
    q, k = F.normalize(torch.randn(2, batch, seq, heads // group, dim), dim=-1).to(dtype)
    rates = torch.logspace(-2.5, 0, heads)  # some heads remember hundreds of tokens, and some a few
    return {
        "q": q,
        "k": k,
        "v": torch.randn(batch, seq, heads, v_dim or dim).to(dtype),
        "g": -rates * F.softplus(torch.randn(batch, seq, heads)),
        "beta": torch.randn(batch, seq, heads).sigmoid().to(dtype),
        "state": torch.randn(batch, heads, dim, v_dim or dim),
    }


def with_resets(g: Tensor) -> Tensor:
    """Mild decay, between tokens that wipe the state out. A difference of running sums would lose the mild part."""
    g = g.clone()
    g[:, 2::23], g[:, 5::37], g[:, 11::41] = -3e4, -math.inf, -60
    return g


def all_alike(k: Tensor) -> Tensor:
    """The worst keys for the chunk's inverse: a series of powers would reach 1e17 on the way to entries under 1."""
    return k[:, :1].expand_as(k).contiguous()


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (2, 83, 2, 20), group=2, v_dim=37, dtypes=(bfloat16, float16, float32), quick=True),
    Case("one_token", (5, 1, 6, 20), group=2, v_dim=37, dtypes=(bfloat16, float16, float32), quick=True),
    Case("strong_decay", (1, 70, 2, 16), g=lambda g: 40 * g - 5, **IN_EMU),
    Case("resets", (1, 70, 1, 16), g=with_resets, **IN_EMU),
    Case("one_key", (1, 70, 1, 16), k=all_alike, g=torch.zeros_like, beta=torch.ones_like, **IN_EMU),
    Case("no_state", (1, 9, 2, 8), state=None, scale=0.7, **IN_EMU),
    Case("no_tokens", (2, 0, 3, 8), **IN_EMU),
    Case("three_tokens", (3, 3, 2, 24), g=with_resets, **IN_EMU),
    Case("no_heads", (2, 5, 0, 8)),
    Case("one_number", (1, 1, 1, 1)),
    Case("narrow", (2, 65, 3, 1)),
    Case("largest_head", (1, 130, 2, 256), dtypes=[float32]),
    Case("largest_head_one_token", (2, 1, 3, 256), dtypes=[float16]),
    Case("qwen3_next", (1, 1030, 32, 128), group=2, dtypes=[bfloat16]),
]
BENCHMARKS = [
    Case("decode", (32, 1, 4, 128), dtypes=[bfloat16], only="ascend"),
    Case("prefill", (1, 2048, 32, 128), dtypes=[bfloat16], only="ascend"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    outputs=("out", "new_state"),
    bound=(cancelling(terms_of_out), cancelling(terms_of_state)),
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    flops=lambda k, v, **_: 7 * v.numel() * k.shape[3],
    sharding=Sharding.batch("q", "k", "v", "g", "beta", "state"),
)
