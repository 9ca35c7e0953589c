"""Inputs that take the paths in this folder. The check holds the plain kernels to them too."""

from math import inf, log
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import Case


def mask_all_but_the_end(x: Tensor) -> Tensor:
    x[:, :-2] = -inf
    x[:, -2:] = torch.tensor([0, log(3)])
    return x


QUICK_IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("long_rows", (2, 20_001), x=lambda x: x - 200, dtypes=(float16, bfloat16, float32), quick=True),
    Case("masked_chunks", (2, 40_000), x=mask_all_but_the_end, **QUICK_IN_EMU),
    Case("sliced_long_rows", (3, 30_000), x=lambda x: x[:, 3:20_004], **QUICK_IN_EMU),
    Case("sliced_heads", (3, 9, 4, 50), x=lambda x: x[:, 1:, 1:3, 5:40], dim=1, **QUICK_IN_EMU),
    Case("channels_last", (2, 5, 7, 33), x=lambda x: x.contiguous(memory_format=torch.channels_last), **QUICK_IN_EMU),
    Case("two_tiles", (3, 257, 70), x=lambda x: 30 * x, dim=1, **QUICK_IN_EMU),
    Case("transposed_first_dim", (45, 300), x=lambda x: x.t(), dim=0),
    Case("swapped_heads", (2, 5, 7, 33), x=lambda x: x.transpose(1, 2)),
    Case("reversed_axes", (4, 5, 6), x=lambda x: x.transpose(0, 2)),
    Case("equal_values", (1, 70_001), x=torch.zeros_like),
    Case("first_dim", (300, 7), dim=0),
    Case("long_inner_dim", (2, 9000, 3), dim=1),
]
