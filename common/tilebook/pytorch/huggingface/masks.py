"""Reads an attention mask as sequences, a window and padding, which is what the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    causal: bool
    window: int | None
    shared: slice | None  # the keys in use, if each row of the batch is one sequence with just these
    offsets: Tensor  # of the queries and of the keys, with the batch's rows end to end
    hidden: Tensor | None  # [batch, keys]: the padding that lies inside a sequence, if there is any


def layout_of(mask: Tensor) -> Layout | None:
    """`mask` is [batch, queries, keys]. None unless a layout says exactly what it does."""
    sees = mask.cpu()
    if sees.dtype != torch.bool:  # an "eager" model's mask is added to the scores
        if not (sees.is_floating_point() and ((sees == 0) | (sees <= torch.finfo(sees.dtype).min)).all()):
            return None
        sees = sees == 0
    (batch, queries, keys), used = sees.shape, sees.any(1)
    if not used.any():
        return None
    key, is_seeing = torch.arange(keys), sees.any(2)
    first, last = sees.byte().argmax(2), keys - 1 - sees.flip(2).byte().argmax(2)
    starts = torch.where(used.any(1), used.byte().argmax(1), keys)

    if torch.equal(sees, used[:, None].expand_as(sees)):
        causal, window, is_new, ends = False, None, torch.zeros_like(is_seeing), last[:, 0] + 1
    else:
        own = torch.arange(queries) + (last - torch.arange(queries))[is_seeing].max()  # each query's own key
        if own[-1] >= keys:
            return None
        causal, ends = True, own[-1].expand(batch) + 1
        is_new = is_seeing & (first == own) & (own > starts[:, None])  # a document's first token sees only itself
        begins = torch.where(is_new, own, starts[:, None]).cummax(1).values
        meant = used[:, None] & (key <= own[:, None]) & (key >= begins[..., None])
        window = None if torch.equal(sees, meant) else int((own - first)[is_seeing].max()) + 1
        if window and not torch.equal(sees, meant & (key > own[:, None] - window)):
            return None

    starts = starts.minimum(ends)
    hidden = ~used & (key >= starts[:, None]) & (key < ends[:, None])
    is_alike = not (hidden.any() or is_new.any()) and len(starts.unique()) == len(ends.unique()) == 1
    cuts = [(0, 0)]
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        # The padding on either side is a sequence of its own, with no queries.
        documents = [(query, query + end - queries) for query in is_new[row].nonzero().flatten().tolist()]
        cuts += [(row * queries + i, row * keys + j) for i, j in [(0, start), *documents, (queries, end)]]
    return Layout(
        causal,
        window,
        shared=slice(int(starts[0]), int(ends[0])) if is_alike else None,
        offsets=torch.tensor(cuts, dtype=torch.int32).T.contiguous().to(mask.device),
        hidden=hidden.to(mask.device) if hidden.any() else None,
    )
