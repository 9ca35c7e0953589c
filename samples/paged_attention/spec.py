"""The contracts of a paged cache: [pages, page_size, kv_heads, dim], where a slot is page * page_size + offset."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int32

from tilebook.spec import (
    ArgumentError,
    Case,
    Comparison,
    Operator,
    Shape,
    Sharding,
    exact,
    require_indices,
    require_like,
    require_number,
    require_tensor,
    ulp,
)

HEAD_LIMIT = 256


def require_caches(k_cache: Tensor, v_cache: Tensor, like: Tensor) -> None:
    require_like("k_cache", k_cache, like)
    if k_cache.dim() != 4 or k_cache.shape[3] != like.shape[2] or not all(k_cache.shape[1:]):
        expected = f"[pages, page_size, kv_heads, {like.shape[2]}], with only the pages allowed to be 0"
        raise ArgumentError(f"k_cache: expected shape {expected}, got {list(k_cache.shape)}")
    require_like("v_cache", v_cache, like, k_cache.shape)


def require_table(name: str, table: Tensor, like: Tensor, axes: int) -> None:
    """An int32 tensor with an entry, or a row of them, for each row of `like`."""
    require_tensor(name, table, [int32])
    if table.device != like.device:
        raise ArgumentError(f"{name}: expected the input's device {like.device}, got {table.device}; move it with .to")
    if table.dim() != axes or table.shape[0] != like.shape[0]:
        raise ArgumentError(
            f"{name}: expected shape [{like.shape[0]}{', pages' * (axes - 1)}], got {list(table.shape)}"
        )


def infer_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    require_tensor("k", k)
    if k.dim() != 3:
        raise ArgumentError(f"k: expected shape [tokens, kv_heads, dim], got {list(k.shape)}")
    require_caches(k_cache, v_cache, k)
    require_like("k", k, k, (k.shape[0], *k_cache.shape[2:]))
    require_like("v", v, k, k.shape)
    require_table("slots", slots, k, 1)
    if k.shape[0] and not k_cache.shape[0]:
        raise ArgumentError(f"k_cache: expected a page or more, to take {k.shape[0]} tokens, got {list(k_cache.shape)}")


def check_slots(k_cache: Tensor, slots: Tensor, **_: Any) -> None:
    require_indices("slots", slots, math.prod(k_cache.shape[:2]), used=slots >= 0)


# EDIT: the arguments, their checks and the output's shape.
def infer_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float | None = None
) -> Tensor:
    require_tensor("q", q)
    if q.dim() != 3 or not 0 < q.shape[2] <= HEAD_LIMIT:
        raise ArgumentError(f"q: expected shape [batch, heads, dim], dim from 1 to {HEAD_LIMIT}, got {list(q.shape)}")
    require_caches(k_cache, v_cache, q)
    if q.shape[1] % k_cache.shape[2]:
        raise ArgumentError(f"k_cache: expected kv_heads that divide q's {q.shape[1]} heads, got {k_cache.shape[2]}")
    require_table("page_table", page_table, q, 2)
    require_table("lengths", lengths, q, 1)
    require_number("scale", 1 if scale is None else scale)
    if not abs(scale or 0) <= torch.finfo(float32).max:
        raise ArgumentError(f"scale: expected a number that is finite in fp32, got {scale}")
    return q.new_empty(q.shape)


def check_pages(k_cache: Tensor, page_table: Tensor, lengths: Tensor, **_: Any) -> None:
    starts = torch.arange(page_table.shape[1], device=lengths.device) * k_cache.shape[1]
    require_indices("lengths", lengths, len(starts) * k_cache.shape[1] + 1, used=lengths > 0)
    require_indices("page_table", page_table, len(k_cache), used=starts < lengths[:, None])


def written(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    """A token whose slot is negative is left out: it goes to a spare row, which is dropped."""
    rows = slots.long().clamp(min=-1) + 1
    return tuple(
        torch.cat([new.new_zeros(1, *new.shape[1:]), cache.flatten(0, 1)])
        .index_copy(0, rows, new)[1:]
        .view(cache.shape)
        for new, cache in ((k, k_cache), (v, v_cache))
    )


# EDIT: the reference. Gradients come from it too.
def attended(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float | None
) -> Tensor:
    page_size, kv_heads = k_cache.shape[1:3]
    page_table = page_table if len(k_cache) else page_table[:, :0]
    used = torch.arange(page_table.shape[1] * page_size, device=q.device) < lengths[:, None]
    pages = page_table.long().where(used[:, ::page_size], 0)
    k, v = (cache[pages].flatten(1, 2).where(used[..., None, None], 0.0) for cache in (k_cache, v_cache))
    scores = torch.einsum("bhgd,bkhd->bhgk", q.unflatten(1, (kv_heads, q.shape[1] // kv_heads)), k)
    scores = scores * (q.shape[2] ** -0.5 if scale is None else scale)
    hidden = ~used & (lengths[:, None] > 0)  # a sequence with no keys mixes zeros, where a softmax of none is NaN
    weights = scores.masked_fill(hidden[:, None, None], -math.inf).softmax(-1)
    return torch.einsum("bhgk,bkhd->bhgd", weights, v).flatten(1, 2).where(lengths[:, None, None] > 0, 0.0)


def attention_bound(c: Comparison) -> str | None:
    """1 ULP, plus a small share of each term: its weight is rounded for the cube unit, and its score has fp32 noise."""
    given = dict(c.arguments)
    q, k, v = (given.pop(name).float().nan_to_num(0.0, 0.0, 0.0) for name in ("q", "k_cache", "v_cache"))
    scale = abs(q.shape[2] ** -0.5 if given["scale"] is None else given["scale"])
    key = attended(q * 0, k, k.abs(), **given)  # the mean magnitudes of the keys that are in use
    share = torch.finfo(c.dtype).eps / 2 + 2e-6 + 4e-7 * scale * (q.abs() * key).sum(-1, keepdim=True)
    terms = attended(q, k, v.abs(), **given)
    return c.within(ulp(c.rounded, c.dtype) + share * terms, "1 ULP and the rounding of the weights")


def sizes(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise ArgumentError(f"expected a shape of batch x keys x heads x dim, got {list(shape)}")
    return shape


def write_example(shape: Shape, dtype: torch.dtype, page_size: int = 16) -> dict[str, Any]:
    """All of the batch's keys are written, into a cache with room for a little over twice as many."""
    batch, keys, kv_heads, dim = sizes(shape)
    tokens = batch * keys
    pages = 2 * tokens // page_size + 1
    k, v = (torch.randn(tokens, kv_heads, dim).to(dtype) for _ in "kv")
    k_cache, v_cache = (torch.randn(pages, page_size, kv_heads, dim).to(dtype) for _ in "kv")
    slots = torch.randperm(pages * page_size, dtype=int32)[:tokens]
    return {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}


def attention_example(
    shape: Shape, dtype: torch.dtype, shorter: Sequence[int] = (), kv_heads: int | None = None, page_size: int = 128
) -> dict[str, Any]:
    """The last sequences have the `shorter` lengths. The pages are shuffled, and all that is unused is rubbish."""
    batch, keys, heads, dim = sizes(shape)
    lengths = torch.tensor([*[keys] * batch, *shorter], dtype=int32)[len(shorter) :]
    most = -(-keys // page_size)
    table = torch.randperm(batch * most, dtype=int32).view(batch, most)
    unused = (torch.arange(most * page_size) >= lengths[:, None]).view(batch, most, page_size)
    caches = [torch.randn(batch * most, page_size, kv_heads or heads or 1, dim).to(dtype) for _ in "kv"]
    for cache in caches:
        cache[unused.flatten(0, 1)[table.flatten().argsort()]] = math.nan
    table = table.masked_fill(unused[..., 0], -(2**30))
    q = (3 * torch.randn(batch, heads, dim)).to(dtype)  # scores so widely spread that a lost key shows
    return {"q": q, "k_cache": caches[0], "v_cache": caches[1], "page_table": table, "lengths": lengths}


def keys_in_use(lengths: Tensor) -> int:
    return int(lengths.clamp(min=0).sum())


def rising(cache: Tensor) -> Tensor:
    """Pages of very different sizes, so that blocks have very different top scores."""
    return cache * torch.linspace(0.1, 40, len(cache), device=cache.device)[:, None, None, None].to(cache.dtype)


def switched_off(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    """All but the last 100 keys of one head score -inf. That is more than a block of them."""
    given = attention_example(shape, dtype, kv_heads=1)
    tokens = torch.arange(shape[1])[:-100]
    given["k_cache"][given["page_table"][:, tokens // 128].long(), tokens % 128, :, 0] = -math.inf
    return given | {"q": torch.ones_like(given["q"])}


def with_gaps(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, lambda x: torch.stack([x, x], 1)[:, 1])


IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}

# EDIT: the cases. The quick ones make the default run.
ATTENTION_CASES = [
    Case("ragged", (3, 1100, 4, 8), shorter=(0, 7), kv_heads=2, dtypes=(float16, bfloat16, float32), quick=True),
    Case("many_heads", (2, 97, 18, 20), shorter=(64,), kv_heads=6, page_size=32, scale=-0.3, **IN_EMU),
    Case("large_pages", (2, 1100, 3, 16), shorter=(1,), page_size=384, dtypes=(bfloat16, float16, float32), **IN_EMU),
    Case("top_changes", (2, 130, 2, 16), page_size=16, k_cache=rising, **IN_EMU),
    # The scores' sums are exact in fp32. At this size, one rounding would move a weight by more than sim allows.
    Case(
        "far_below_zero",
        (1, 40, 2, 8),
        q=lambda q: q * 0 + 256,
        k_cache=lambda k: (k * 8).round() / 1024 - 256,
        **IN_EMU,
    ),
    Case("minus_inf", (1, 2200, 2, 8), example=switched_off, **IN_EMU),
    Case("large_group", (2, 54, 71, 12), kv_heads=1, dtypes=[float16]),
    Case("negative_length", (3, 5, 2, 8), shorter=(-3, 4), page_size=4, **IN_EMU),
    Case("no_pages", (2, 0, 2, 8), **IN_EMU),
    Case("strided", (2, 140, 4, 8), **with_gaps("q", "v_cache", "page_table", "lengths"), **IN_EMU),
    Case("odd_pages", (2, 163, 3, 7), shorter=(5,), page_size=5),
    Case("narrowest_head", (2, 150, 3, 1), kv_heads=1),
    Case("largest_head", (1, 140, 8, 256)),
    Case("many_heads_share", (1, 90, 71, 64), kv_heads=1),
    Case("empty_batch", (0, 9, 2, 8)),
    Case("llama", (3, 1100, 32, 128), shorter=(1, 1024), kv_heads=8, dtypes=[bfloat16]),
]
WRITE_CASES = [
    Case("awkward", (1, 83, 3, 20), dtypes=(float16, bfloat16, float32), quick=True),
    Case("strided", (3, 3, 2, 8), **with_gaps("k", "v", "k_cache", "v_cache", "slots"), **IN_EMU),
    Case("no_tokens", (1, 0, 2, 8), **IN_EMU),
    Case("widest", (1, 3, 64, 256), page_size=1),
    Case("llama", (4, 1024, 8, 128), page_size=128, dtypes=[bfloat16]),
]

PAGED_ATTENTION = Operator(
    name="paged_attention",
    infer=infer_attention,
    reference=attended,
    bound=attention_bound,
    example=attention_example,
    cases=ATTENTION_CASES,
    benchmarks=[Case("llama", (16, 2048, 32, 128), kv_heads=8, dtypes=[float16], only="ascend", cann_us=146.1)],
    flops=lambda q, lengths, **_: 4 * keys_in_use(lengths) * math.prod(q.shape[1:]),
    least_bytes=lambda q, k_cache, lengths, **_: (
        2 * (q.nbytes + keys_in_use(lengths) * math.prod(k_cache.shape[2:]) * q.itemsize)
    ),
    check_values=check_pages,
    sharding=Sharding.batch("q", "page_table", "lengths"),
)
WRITE_KV_CACHE = Operator(
    name="write_kv_cache",
    infer=infer_write,
    reference=written,
    changes=("k_cache", "v_cache"),
    bound=exact,
    example=write_example,
    cases=WRITE_CASES,
    benchmarks=WRITE_CASES[-1:],
    flops=lambda **_: 0,
    least_bytes=lambda k, slots, **_: 4 * k.nbytes + slots.nbytes,
    check_values=check_slots,
)
