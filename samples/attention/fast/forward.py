"""Attention with a staircase for the causal mask, each key read once in decoding, and no copy of a cache."""

import torch

from .. import attention as plain
from .staircase import attend_causally


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Hugging Face's cache is [batch, heads, seq, dim] in memory. To the kernels, that is sequences of one head."""
    heads_first = x.transpose(1, 2)
    return plain.as_matrix(heads_first.flatten(0, 1)[:, :, None] if heads_first.is_contiguous() else x)


def launch(
    out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None
) -> None:
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    if not keys or (causal and queries > keys):  # some queries see no key
        return plain.launch(out, q, k, v, causal, scale)
    group, scale = heads // kv_heads, float(dim**-0.5 if scale is None else scale)
    if queries == 1:  # it sees every key, so a group's heads can stand in for the queries of one head
        out, q = [x[:, 0].unflatten(1, (kv_heads, group)).transpose(1, 2) for x in (out, q)]
        queries, heads, group, causal = group, kv_heads, 1, False
    tensors = *map(as_matrix, (q, k, v, out)), q.new_empty(batch * heads)
    if causal:
        attend_causally(tensors, queries, dim, group, scale)
    else:
        tiling = plain.choose_tiling(queries, dim, q.dtype)
        plain.attention_kernel(*tensors, plain.mask_for(q, False, tiling), dim, group, scale, False, tiling)
