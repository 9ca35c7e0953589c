"""Inputs that take the paths in this folder. The check holds the plain kernel to them too."""

from torch import Tensor

from tilebook.spec import Case

from ..spec import HALF_FIRST, IN_EMU


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


CASES = [
    Case("decode", (2, 1, 6, 24), keys=1100, kv_heads=2, causal=True, k=heads_first, dtypes=HALF_FIRST, quick=True),
    Case("grouped", (2, 45, 6, 20), keys=150, kv_heads=2, causal=True, v=heads_first, scale=-0.2, **IN_EMU),
    Case("no_mask", (2, 37, 4, 20), keys=101, kv_heads=2, q=heads_first, scale=0.4, **IN_EMU),
    Case("many_heads_share", (1, 1, 71, 64), keys=90, kv_heads=1),
]
