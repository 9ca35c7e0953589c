"""The contract of softmax: what it takes, what the right answer is, and the inputs that test it."""

from math import inf, log, nan
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import Backward, Case, Operator, Shape, Sharding, last_place, require_dim, require_tensor


# EDIT: the arguments, their checks and the output's shape.
def infer(x: Tensor, dim: int = -1) -> Tensor:
    require_tensor("x", x)
    require_dim("dim", dim, x)
    return x.new_empty(x.shape)


# EDIT: the reference. It is called in fp64 for the right answer, and in the input's dtype as the peer.
def reference(x: Tensor, dim: int) -> Tensor:
    return torch.softmax(x, dim)


def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    return {"x": (3 * torch.randn(shape)).to(dtype)}


def mask_all_but_the_end(x: Tensor) -> Tensor:
    x[:, :-2] = -inf
    x[:, -2:] = torch.tensor([0, log(3)])
    return x


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


# EDIT: the cases. The quick ones make the default run.
CASES = [
    Case("awkward", (183, 781), x=lambda x: x + 100, quick=True),
    Case("inner_dim", (3, 37, 50), x=lambda x: x + 100, dim=1, dtypes=(bfloat16, float32, float16), quick=True),
    Case("long_rows", (2, 20_001), x=lambda x: x - 200, dtypes=(float16, bfloat16, float32), quick=True),
    Case("masked", (), x=[[-inf] * 3, [0, inf, 1], [0, nan, 1], [0, -inf, 0]], quick=True, compiled=False),
    Case("masked_chunks", (2, 40_000), x=mask_all_but_the_end, quick=True, compiled=False),
    Case("sliced", (20, 100), x=lambda x: x[1::2, 3:70], quick=True, compiled=False),
    Case("sliced_long_rows", (3, 30_000), x=lambda x: x[:, 3:20_004], quick=True, compiled=False),
    Case("sliced_heads", (3, 9, 4, 50), x=lambda x: x[:, 1:, 1:3, 5:40], dim=1, quick=True, compiled=False),
    Case("wide_spread", (2, 9, 20), x=lambda x: 100 * x, dim=1, quick=True, compiled=False),
    Case("transposed", (45, 300), x=lambda x: x.t(), dim=0, quick=True, compiled=False),
    Case("channels_last", (2, 5, 7, 33), x=channels_last, quick=True, compiled=False),
    Case("swapped_heads", (2, 5, 7, 33), x=lambda x: x.transpose(1, 2)),
    Case("reversed_axes", (4, 5, 6), x=lambda x: x.transpose(0, 2)),
    Case("far_from_zero", (), x=[[1000, 1001, 1002], [-200, -201, -202]]),
    Case("lowest_value", (2, 3), x=lambda x: x.fill_(torch.finfo(x.dtype).min)),
    Case("equal_values", (1, 70_001), x=torch.zeros_like),
    Case("width_1", (5, 1)),
    Case("width_33", (70, 33), x=lambda x: x - 50),
    Case("first_dim", (300, 7), dim=0),
    Case("long_inner_dim", (2, 9000, 3), dim=1),
    Case("rank_6", (2, 3, 2, 5, 2, 3), dim=-3),
    Case("scalar", ()),
    Case("no_rows", (0, 3)),
    Case("no_columns", (3, 0)),
    Case("vocabulary", (84, 50_257), dtypes=[bfloat16]),
]

BENCHMARKS = [
    Case("short_rows", (1024, 256), dtypes=[float32], only="ascend"),
    Case("square", (2048, 2048), dtypes=[float32], only="ascend", cann_us=38.0),
    Case("attention", (4096, 4096), dtypes=[bfloat16], only="ascend", cann_us=91.8),
    Case("inner_dim", (31, 67, 127, 257), dim=2, dtypes=[bfloat16], only="ascend", cann_us=786.0),
    Case("first_dim", (8192, 8192), dim=0, dtypes=[float16], only="ascend"),
    Case("long_rows", (256, 131_072), dtypes=[bfloat16], only="ascend"),
    *(
        Case(f"width_{shape[1]}", shape, dtypes=[bfloat16], only="cuda")
        for shape in [(65536, 1024), (16384, 4096), (4096, 32768), (2048, 50257), (1024, 131072)]
    ),
    Case("few_rows", (8, 131_072), dtypes=[bfloat16], only="cuda"),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    eager=reference,
    bound=last_place,
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    backward=Backward(of=["x"]),
    flops=lambda x, **_: 5 * x.numel(),
    sharding=Sharding(lambda axis, x, dim, **_: ["x"] if axis != dim % x.dim() else []),
)
