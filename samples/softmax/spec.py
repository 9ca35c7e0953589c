"""The contract of softmax: what it takes, what the right answer is, and the inputs that test it."""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

# EDIT: the bound's name, if you change it below.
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


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
QUICK_IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
CASES = [
    Case("awkward", (183, 781), x=lambda x: x + 100, quick=True),
    Case("inner_dim", (3, 37, 50), x=lambda x: x + 100, dim=1, dtypes=(bfloat16, float32, float16), quick=True),
    Case("masked", (), x=[[-inf] * 3, [0, inf, 1], [0, nan, 1], [0, -inf, 0]], **QUICK_IN_EMU),
    Case("wide_spread", (2, 9, 20), x=lambda x: 100 * x, dim=1, **QUICK_IN_EMU),
    Case("far_from_zero", (), x=[[1000, 1001, 1002], [-200, -201, -202]]),
    Case("lowest_value", (2, 3), x=lambda x: x.fill_(torch.finfo(x.dtype).min)),
    Case("width_1", (5, 1)),
    Case("width_33", (70, 33), x=lambda x: x - 50),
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
    Case("middle_dim", (127, 257, 1023), dim=1, dtypes=[bfloat16], only="ascend"),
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
    # EDIT: how close a result must be. docs/precision.md lists the bounds.
    bound=last_place,
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    backward=Backward(of=["x"]),
    flops=lambda x, **_: 5 * x.numel(),
    sharding=Sharding(lambda axis, x, dim, **_: ["x"] if axis != dim % x.dim() else []),
)
