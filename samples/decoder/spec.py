"""The contract of one decoding step, through all the layers of a Llama, a Qwen2 or a Qwen3.

Every weight and cache has the layers as its first axis. `lengths` counts the tokens that are already in the caches.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32, int32

from tilebook.spec import (
    ArgumentError,
    Case,
    Comparison,
    Operator,
    Shape,
    cancelling,
    like_pytorch,
    require_indices,
    require_like,
    require_not_negative,
    require_tensor,
)

HEAD_LIMIT, GROUP_LIMIT = 256, 32


# EDIT: the arguments, their checks and the output's shape.
def infer(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    attention_norm: Tensor,
    qkv_weight: Tensor,
    out_weight: Tensor,
    mlp_norm: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    qkv_bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    batch, hidden = sizes_of("x", x, x, "batch", "hidden")
    layers, _, _, kv_heads, dim = sizes_of("k_cache", k_cache, x, "layers", "pages", "page_size", "kv_heads", "dim")
    if dim % 2 or dim > HEAD_LIMIT:
        raise ArgumentError(f"k_cache: expected heads of an even size up to {HEAD_LIMIT}, got {dim}")
    require_like("v_cache", v_cache, x, k_cache.shape)
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        if not cache.is_contiguous():
            raise ArgumentError(f"{name}: expected a contiguous tensor, as it is written in place")
    require_like("cos", cos, x, (batch, dim // 2), or_fp32=True)
    require_like("sin", sin, cos, cos.shape)
    require_table("page_table", page_table, x, 2)
    require_table("lengths", lengths, x, 1)
    for name, pages in ("k_cache", k_cache), ("page_table", page_table):
        if batch and not pages.shape[1]:
            raise ArgumentError(f"{name}: expected a page or more, for the new tokens, got shape {list(pages.shape)}")

    q_width = sizes_of("out_weight", out_weight, x, "layers", "hidden", "heads * dim")[2]
    if q_width % (kv_heads * dim):
        raise ArgumentError(
            f"out_weight: expected heads * {dim} columns, with heads a multiple of {kv_heads}, got {q_width}"
        )
    if q_width > GROUP_LIMIT * kv_heads * dim:
        raise ArgumentError(
            f"out_weight: expected up to {GROUP_LIMIT} heads for each of the caches' {kv_heads}, got {q_width // dim}. "
            "Repeat the heads of k and v."
        )
    inner = sizes_of("gate_weight", gate_weight, x, "layers", "inner", "hidden")[1]
    qkv_width = q_width + 2 * kv_heads * dim
    require_like("attention_norm", attention_norm, x, (layers, hidden))
    require_like("qkv_weight", qkv_weight, x, (layers, qkv_width, hidden))
    require_like("out_weight", out_weight, x, (layers, hidden, q_width))
    require_like("mlp_norm", mlp_norm, x, (layers, hidden))
    require_like("gate_weight", gate_weight, x, (layers, inner, hidden))
    require_like("up_weight", up_weight, x, (layers, inner, hidden))
    require_like("down_weight", down_weight, x, (layers, hidden, inner))
    for name, value, width in ("qkv_bias", qkv_bias, qkv_width), ("q_norm", q_norm, dim), ("k_norm", k_norm, dim):
        if value is not None:
            require_like(name, value, x, (layers, width))
    if (q_norm is None) != (k_norm is None):
        raise ArgumentError(f"{'q_norm' if q_norm is None else 'k_norm'}: expected both q_norm and k_norm, or neither")
    require_not_negative("eps", eps)
    return x.new_empty(x.shape)


def sizes_of(name: str, tensor: Tensor, x: Tensor, *axes: str) -> Shape:
    """The shape of a tensor that is like `x` and has these axes. Only those that count things may be empty."""
    require_tensor(name, tensor)
    require_like(name, tensor, x)
    if tensor.dim() != len(axes):
        raise ArgumentError(f"{name}: expected shape [{', '.join(axes)}], got {list(tensor.shape)}")
    for axis, size in zip(axes, tensor.shape, strict=True):
        if not size and axis not in ("batch", "layers", "pages"):
            raise ArgumentError(f"{name}: expected {axis} to be 1 or more, got shape {list(tensor.shape)}")
    return tensor.shape


def require_table(name: str, table: Tensor, x: Tensor, axes: int) -> None:
    """An int32 tensor with an entry, or a row of them, for each sequence."""
    require_tensor(name, table, [int32])
    if table.device != x.device:
        raise ArgumentError(f"{name}: expected the input's device {x.device}, got {table.device}; move it with .to")
    if table.dim() != axes or table.shape[0] != x.shape[0]:
        raise ArgumentError(f"{name}: expected shape [{x.shape[0]}{', pages' * (axes - 1)}], got {list(table.shape)}")


def check_pages(k_cache: Tensor, page_table: Tensor, lengths: Tensor, **_: Any) -> None:
    """Sequences may share full pages, as they do a common prompt, but not one that takes a new token."""
    pages, page_size = k_cache.shape[1:3]
    require_indices("lengths", lengths, page_table.shape[1] * page_size)
    used = torch.arange(page_table.shape[1], device=lengths.device) * page_size <= lengths[:, None]
    require_indices("page_table", page_table, pages, used=used)
    written = new_slots(page_table, lengths, page_size)[0]
    if len(shared := written[page_table[used].bincount()[written] > 1]):
        raise ArgumentError(
            f"page_table: page {int(shared[0])} takes a new token, but is in use twice. Give each user its own copy."
        )


def new_slots(page_table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Each new token's page, and its place in that page."""
    return page_table.gather(1, lengths.long()[:, None] // page_size)[:, 0].long(), lengths.long() % page_size


# EDIT: the norm.
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
    page_size, kv_heads, dim = k_cache.shape[1:]
    seen = torch.arange(page_table.shape[1] * page_size, device=q.device) <= lengths[:, None]
    pages = page_table.long().where(seen[:, ::page_size], 0)
    k, v = (cache[pages].flatten(1, 2).where(seen[..., None, None], 0.0) for cache in (k_cache, v_cache))
    scores = torch.einsum("bhgd,bkhd->bhgk", q.unflatten(1, (kv_heads, -1)), k) * dim**-0.5
    weights = scores.masked_fill(~seen[:, None, None], -math.inf).softmax(-1)
    return torch.einsum("bhgk,bkhd->bhgd", weights, v).flatten(1)


def reference(
    x: Tensor, cos: Tensor, sin: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor,
    attention_norm: Tensor, qkv_weight: Tensor, out_weight: Tensor,
    mlp_norm: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor,
    qkv_bias: Tensor | None, q_norm: Tensor | None, k_norm: Tensor | None, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The output and the new caches. In 16 bits it rounds where transformers does."""
    layers, _, page_size, kv_heads, dim = k_cache.shape
    k_cache, v_cache, slots = k_cache.clone(), v_cache.clone(), new_slots(page_table, lengths, page_size)
    # EDIT: the layer.
    for layer in range(layers):
        bias = None if qkv_bias is None else qkv_bias[layer]
        qkv = F.linear(rms_norm(x, attention_norm[layer], eps), qkv_weight[layer], bias)
        q, k, v = qkv.unflatten(1, (-1, dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
        if q_norm is not None and k_norm is not None:
            q, k = rms_norm(q, q_norm[layer], eps), rms_norm(k, k_norm[layer], eps)
        q, k = rope(q, cos, sin), rope(k, cos, sin)
        k_cache[layer][slots], v_cache[layer][slots] = k, v
        x = x + F.linear(attend(q, k_cache[layer], v_cache[layer], page_table, lengths), out_weight[layer])
        normed = rms_norm(x, mlp_norm[layer], eps)
        gate, up = F.linear(normed, gate_weight[layer]), F.linear(normed, up_weight[layer])
        x = x + F.linear(F.silu(gate) * up, down_weight[layer])
    return x, k_cache, v_cache


def like_the_model(c: Comparison) -> str | None:
    """In 16 bits, as close as PyTorch's own layers come. In fp32, within 2e-5 of the largest value in the row."""
    return cancelling()(c) if c.dtype == float32 else like_pytorch(c)


def only_new_slots(name: str) -> Callable[[Comparison], str | None]:
    """For a cache: the new tokens are held to the output's bound, and all else must be as it was."""

    def bound(c: Comparison) -> str | None:
        old, given = c.arguments[name], c.arguments
        new = (slice(None), *new_slots(given["page_table"], given["lengths"], old.shape[2]))
        is_right = (c.got == old) | (c.got.isnan() & old.isnan())
        is_right[new] = True
        peer = None if c.peer is None else c.peer[new].flatten(2)
        tokens = Comparison(c.got[new].flatten(2), c.reference[new].flatten(2), peer, {})
        return c.everywhere(is_right, "a slot of no new token has changed") or like_the_model(tokens)

    return bound


def example(
    shape: Shape,
    dtype: torch.dtype,
    layers: int = 2,
    heads: int | None = None,
    kv_heads: int | None = None,
    dim: int = 64,
    page_size: int = 128,
    shorter: Sequence[int] = (),
    model: str = "llama",
) -> dict[str, Any]:
    """`keys` counts the new token, and the last sequences have the `shorter` lengths. All that is unused is rubbish."""
    if len(shape) != 4 or not shape[1]:
        raise ArgumentError(f"expected a shape of batch x keys x hidden x inner, with a key or more, got {list(shape)}")
    if model not in ("llama", "qwen2", "qwen3"):
        raise ArgumentError(f"model: expected llama, qwen2 or qwen3, got {model!r}")
    batch, keys, hidden, inner = shape
    heads = heads or max(hidden // dim, 1)
    kv_heads = kv_heads or heads // math.gcd(heads, 4)

    def weight(width: int, depth: int) -> Tensor:
        return (torch.randn(layers, width, depth) * max(depth, 1) ** -0.5).to(dtype)

    def row(width: int, mean: float) -> Tensor:
        return (mean + torch.randn(layers, width) / 2).to(dtype)

    lengths = torch.tensor([*[keys - 1] * batch, *shorter], dtype=int32)[len(shorter) :]
    most = -(-keys // page_size)
    table = torch.randperm(batch * most, dtype=int32).view(batch, most)
    places = torch.arange(most * page_size).view(most, page_size)
    unused = (places >= lengths[:, None, None]).flatten(0, 1)[table.flatten().argsort()]
    k_cache, v_cache = (
        torch.randn(layers, batch * most, page_size, kv_heads, dim).masked_fill_(unused[..., None, None], math.nan)
        for _ in "kv"
    )
    angles, qkv_width = lengths[:, None] * 1e4 ** -torch.linspace(0, 1, dim // 2), (heads + 2 * kv_heads) * dim
    return {
        "x": torch.randn(batch, hidden).to(dtype),
        "cos": angles.cos().to(dtype),
        "sin": angles.sin().to(dtype),
        "k_cache": (2 * k_cache).to(dtype),  # scores so widely spread that attention matters to the result
        "v_cache": v_cache.to(dtype),
        "page_table": table.masked_fill(places[:, 0] > lengths[:, None], -(2**30)),
        "lengths": lengths,
        "attention_norm": row(hidden, 1),
        "qkv_weight": weight(qkv_width, hidden),
        "out_weight": weight(hidden, heads * dim),
        "mlp_norm": row(hidden, 1),
        "gate_weight": weight(inner, hidden),
        "up_weight": weight(inner, hidden),
        "down_weight": weight(hidden, inner),
        "qkv_bias": row(qkv_width, 0) if model == "qwen2" else None,
        "q_norm": row(dim, 1) if model == "qwen3" else None,
        "k_norm": row(dim, 1) if model == "qwen3" else None,
    }


def weights_of(named: dict[str, Any]) -> list[Tensor]:
    return [value for name, value in named.items() if name.endswith(("weight", "norm", "bias")) and value is not None]


def keys_read(k_cache: Tensor, lengths: Tensor) -> int:
    return len(k_cache) * (int(lengths.sum()) + len(lengths))


def flops(x: Tensor, k_cache: Tensor, lengths: Tensor, **named: Any) -> int:
    attention = 4 * keys_read(k_cache, lengths) * named["out_weight"].shape[2]
    return 2 * len(x) * sum(weight.numel() for weight in weights_of(named)) + attention


def least_bytes(x: Tensor, k_cache: Tensor, lengths: Tensor, **named: Any) -> int:
    caches = 2 * keys_read(k_cache, lengths) * math.prod(k_cache.shape[3:]) * x.itemsize
    return 2 * x.nbytes + sum(weight.nbytes for weight in weights_of(named)) + caches


IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
SMALL: dict[str, Any] = {"heads": 4, "kv_heads": 2, "dim": 16, "page_size": 16}
WIDE_HEADS: dict[str, Any] = SMALL | {"dim": 32}
ODD: dict[str, Any] = {"heads": 6, "kv_heads": 3, "dim": 10, "page_size": 5}

# EDIT: the cases. The quick ones make the default run.
CASES = [
    Case("llama", (3, 40, 64, 96), shorter=(0, 16), dtypes=(bfloat16, float16, float32), quick=True, **SMALL),
    Case("qwen2", (2, 40, 64, 96), model="qwen2", dtypes=(float16, float32), **SMALL, **IN_EMU),
    Case("qwen3", (2, 40, 64, 96), model="qwen3", dtypes=(float32, bfloat16), **WIDE_HEADS, **IN_EMU),
    Case("awkward", (3, 93, 77, 101), model="qwen3", shorter=(79, 80), **ODD, **IN_EMU),
    Case("long", (2, 2100, 32, 48), layers=1, dim=16, shorter=(1024,), dtypes=[float32]),
    Case("many_sequences", (70, 9, 32, 48), layers=1, dtypes=[float16], **SMALL),
    Case("largest_head", (2, 150, 48, 32), heads=2, kv_heads=2, dim=256, model="qwen3", layers=1, dtypes=[float32]),
    Case("many_heads", (2, 54, 32, 32), heads=64, kv_heads=8, dim=128, model="qwen3", layers=1, dtypes=[float16]),
    Case("one_cube_tile", (1, 54, 32, 32), heads=16, kv_heads=4, layers=1, dtypes=[bfloat16]),
    Case("one_of_each", (1, 1, 1, 1), layers=1, dim=2, page_size=1, dtypes=[float32]),
    Case("no_layers", (2, 3, 16, 16), layers=0, dim=16, **IN_EMU),
    Case("smollm2", (5, 1100, 576, 1536), kv_heads=3, shorter=(0, 7, 128), dtypes=[bfloat16]),
]
BENCHMARKS = [
    Case("llama_1b", (16, 1024, 2048, 8192), dtypes=[bfloat16], only="ascend"),
    Case("smollm2_135m", (16, 1024, 576, 1536), kv_heads=3, dtypes=[bfloat16], only="ascend"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    changes=("k_cache", "v_cache"),
    bound=(like_the_model, only_new_slots("k_cache"), only_new_slots("v_cache")),
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    flops=flops,
    least_bytes=least_bytes,
    check_values=check_pages,
)
