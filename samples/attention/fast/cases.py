"""Inputs that take the paths in this folder. The check holds the plain kernel to them too."""

from typing import Any

from torch import Tensor

from tilebook.spec import Case

from ..spec import HALF_FIRST, IN_EMU


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


DECODING: dict[str, Any] = {"causal": True, "check_gradients": False}
CASES = [
    Case("decode", (2, 1, 4, 24), keys=530, kv_heads=2, k=heads_first, dtypes=HALF_FIRST, quick=True, **DECODING),
    Case("grouped", (2, 45, 6, 20), keys=150, kv_heads=2, causal=True, v=heads_first, scale=-0.2),
    Case("no_mask", (1, 37, 4, 20), keys=50, kv_heads=2, q=heads_first, scale=0.4, **IN_EMU),
    Case("three_queries", (2, 3, 6, 20), keys=530, kv_heads=3, **DECODING, **IN_EMU),
    Case("few_queries_window", (2, 4, 4, 8), keys=150, causal=True, window=90, v=heads_first, **IN_EMU),
    Case("one_query_window", (2, 1, 3, 8), keys=70, causal=True, window=33, **IN_EMU),
    Case("long_cache", (2, 1, 4, 8), keys=2100, kv_heads=2, causal=True, k=heads_first),
    Case("many_heads_share", (1, 1, 71, 64), keys=90, kv_heads=1),
]
