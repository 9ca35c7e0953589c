"""Inputs that take the paths in this folder. The check holds the plain kernels to them too."""

import torch
from torch import bfloat16, float16, float32

from tilebook.spec import Case

HUGE = torch.tensor([[1.0], [1e18], [1e36]])
CASES = [
    Case("long_rows", (3, 20_001), x=lambda x: x / 100, eps=1e-3, dtypes=(bfloat16, float16, float32), quick=True),
    Case("sliced_long_rows", (3, 20_001), x=lambda x: x.repeat(1, 2)[:, 3:20_004]),
    Case("huge_long_rows", (3, 20_001), x=lambda x: (x * HUGE.to(x.device)).to(x.dtype), dtypes=(float32, bfloat16)),
    Case("swapped_heads", (2, 5, 7, 33), x=lambda x: x.transpose(1, 2), quick=True, compiled=False),
]
