"""Inputs that take the paths in this folder. The check holds the plain kernel to them too."""

from typing import Any

import torch

from tilebook.spec import Case, Shape

from ..spec import example


def packed(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    """q and k as slices of one projection, which also holds v."""
    named = example(shape, dtype, kv_heads=1)
    _, q, k = torch.cat([named["k"], named["q"], named["k"] + 1], 2).split([1, shape[2], 1], 2)
    return named | {"q": q, "k": k}


CASES = [
    Case("interleaved", (2, 21, 1, 32), interleaved=True, quick=True),  # a whole block and a tail
    Case("packed", (2, 5, 3, 16), example=packed, quick=True, compiled=False),
    Case("blocks_left_over", (1, 10_000, 1, 128), dtypes=[torch.bfloat16]),  # they do not fill the last iteration
]
