"""Attention with a staircase for the causal mask, each key read once in decoding, and no copy of a cache."""

from typing import Any

import torch

from .. import attention as plain
from ..masks import window_for
from .few_queries import MOST_QUERIES, attend_to_cache
from .staircase import attend_causally


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Hugging Face's cache is [batch, heads, seq, dim] in memory. To the kernels, that is sequences of one head."""
    heads_first = x.transpose(1, 2)
    return plain.as_matrix(heads_first.flatten(0, 1)[:, :, None] if heads_first.is_contiguous() else x)


def attend(
    out: torch.Tensor,
    log_total: torch.Tensor | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
) -> None:
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    group, scale, window = heads // kv_heads, float(dim**-0.5 if scale is None else scale), window_for(window, keys)
    if not keys or (causal and queries > keys):  # some queries see no key
        return plain.attend(out, log_total, q, k, v, causal, scale, window)
    if queries == 1 and not window and keys >= plain.choose_tiling(group, dim, q.dtype).keys:
        # One head fills a whole block. The query sees every key, so a group's heads can stand in for queries.
        out, q = [x[:, 0].unflatten(1, (kv_heads, group)).transpose(1, 2) for x in (out, q)]
        return plain.attend(out, log_total, q, k, v, False, scale, None, as_matrix)
    is_decoding = queries == 1 or queries < min(keys, MOST_QUERIES + 1)
    if is_decoding and group * queries <= plain.CUBE_ROWS and log_total is None:
        return attend_to_cache(out, q, [as_matrix(k), as_matrix(v)], kv_heads, bool(causal), scale, window)
    if causal and not window:
        tensors = *map(as_matrix, (q, k, v, out)), q.new_empty(batch * heads)
        return attend_causally(tensors, log_total, queries, dim, group, scale)
    return plain.attend(out, log_total, q, k, v, causal, scale, window, as_matrix)


def launch(out: torch.Tensor, *arguments: Any) -> None:
    attend(out, None, *arguments)


def launch_keeping(out: torch.Tensor, kept_out: torch.Tensor, log_total: torch.Tensor, *arguments: Any) -> None:
    attend(out, log_total, *arguments)
    kept_out.copy_(out)
