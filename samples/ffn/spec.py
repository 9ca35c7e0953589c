"""The contract of the feed-forward block.

n = LayerNorm(x) if its parameters are given, else x
h = act(up(n)), times gate(n) if gated        `up` is the activated projection: the reverse of Llama's names
y = alpha * down(h) + beta * r                r is x or n; with residual_is="none", y = down(h)
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook.spec import (
    ArgumentError,
    Backward,
    Case,
    Operator,
    Shape,
    Sharding,
    like_pytorch,
    require_choice,
    require_like,
    require_not_negative,
    require_number,
    require_tensor,
)

# EDIT: the activations.
ACTIVATIONS: dict[str, Any] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


# EDIT: the arguments, their checks and the output's shape.
def infer(
    input: Tensor,
    up_fc_weight: Tensor,
    up_fc_bias: Tensor | None,
    down_proj_weight: Tensor,
    down_proj_bias: Tensor | None,
    gate_up_proj_weight: Tensor | None = None,
    gate_up_proj_bias: Tensor | None = None,
    layernorm_weight: Tensor | None = None,
    layernorm_bias: Tensor | None = None,
    act_mode: str = "gelu",
    residual_is: str = "none",
    eps: float = 1e-5,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    require_tensor("input", input)
    require_like("up_fc_weight", up_fc_weight, input)
    if input.dim() < 1:
        raise ArgumentError("input: expected shape [..., hidden], got a 0-d tensor")
    if up_fc_weight.dim() != 2:
        raise ArgumentError(f"up_fc_weight: expected shape [inner, hidden], got {list(up_fc_weight.shape)}")
    hidden, inner = input.shape[-1], up_fc_weight.shape[0]
    require_like("up_fc_weight", up_fc_weight, input, (inner, hidden))
    require_like("down_proj_weight", down_proj_weight, input, (hidden, inner))
    for name, tensor, shape in [
        ("up_fc_bias", up_fc_bias, (inner,)),
        ("down_proj_bias", down_proj_bias, (hidden,)),
        ("gate_up_proj_weight", gate_up_proj_weight, (inner, hidden)),
        ("gate_up_proj_bias", gate_up_proj_bias, (inner,)),
        ("layernorm_weight", layernorm_weight, (hidden,)),
        ("layernorm_bias", layernorm_bias, (hidden,)),
    ]:
        if tensor is not None:
            require_like(name, tensor, input, shape)
    if gate_up_proj_bias is not None and gate_up_proj_weight is None:
        raise ArgumentError("gate_up_proj_bias: expected None when gate_up_proj_weight is None, got a tensor")
    if layernorm_bias is not None and layernorm_weight is None:
        raise ArgumentError("layernorm_bias: expected None when layernorm_weight is None, got a tensor")
    require_choice("act_mode", act_mode, tuple(ACTIVATIONS))
    require_choice("residual_is", residual_is, ("none", "input", "normed_input"))
    require_not_negative("eps", eps)
    require_number("alpha", alpha)
    require_number("beta", beta)
    return input.new_empty(input.shape)


# EDIT: the reference. It is called in fp64 for the right answer, and in the input's dtype as the peer.
def reference(
    input: Tensor, act_mode: str, residual_is: str, eps: float, alpha: float, beta: float, **p: Any
) -> Tensor:
    n = input
    if p["layernorm_weight"] is not None:
        n = F.layer_norm(input, input.shape[-1:], p["layernorm_weight"], p["layernorm_bias"], eps)
    h = ACTIVATIONS[act_mode](F.linear(n, p["up_fc_weight"], p["up_fc_bias"]))
    if p["gate_up_proj_weight"] is not None:
        h = h * F.linear(n, p["gate_up_proj_weight"], p["gate_up_proj_bias"])
    f = F.linear(h, p["down_proj_weight"], p["down_proj_bias"])
    if residual_is == "none":
        return f
    r = input if residual_is == "input" else n
    return torch.add(f if alpha == 1 else alpha * f, r, alpha=beta)


def keeps(input: Tensor, up_fc_weight: Tensor, gate_up_proj_weight: Tensor | None, **_: Any) -> tuple[Tensor, Tensor]:
    """up(n) and gate(n), with their biases and before the activation. The backward recomputes the rest from them."""
    tokens, inner = math.prod(input.shape[:-1]), up_fc_weight.shape[0]
    return input.new_empty(tokens, inner), input.new_empty(0 if gate_up_proj_weight is None else tokens, inner)


def example(
    shape: Shape, dtype: torch.dtype, gated: bool = True, bias: bool = False, norm: bool = False
) -> dict[str, Any]:
    """A shape is TOKENSxHIDDENxINNER, with any number of leading axes for the tokens."""
    if len(shape) < 3:
        raise ArgumentError(f"An ffn shape is TOKENSxHIDDENxINNER, such as 16x2048x5632; got {len(shape)} size(s)")
    *tokens, hidden, inner = shape

    def random(*size: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
        return (torch.randn(size) * scale + mean).to(dtype)

    return {
        "input": random(*tokens, hidden, mean=0.5),
        "up_fc_weight": random(inner, hidden, scale=max(hidden, 1) ** -0.5),
        "up_fc_bias": random(inner) if bias else None,
        "down_proj_weight": random(hidden, inner, scale=max(inner, 1) ** -0.5),
        "down_proj_bias": random(hidden) if bias else None,
        "gate_up_proj_weight": random(inner, hidden, scale=max(hidden, 1) ** -0.5) if gated else None,
        "gate_up_proj_bias": random(inner) if gated and bias else None,
        "layernorm_weight": random(hidden, scale=0.2, mean=1.0) if norm else None,
        "layernorm_bias": random(hidden, scale=0.2) if norm else None,
        "act_mode": "silu",
    }


def flops(input: Tensor, up_fc_weight: Tensor, gate_up_proj_weight: Tensor | None, **_: Any) -> int:
    return 2 * input.numel() * len(up_fc_weight) * (2 if gate_up_proj_weight is None else 3)


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
everything = partial(example, bias=True, norm=True)
ungated = partial(everything, gated=False)
IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
FP16_FIRST = (float16, bfloat16, float32)
GPT2: Any = dict.fromkeys(("up_fc_weight", "down_proj_weight", "gate_up_proj_weight"), lambda w: w.t().contiguous().t())
# In fp16 the gated product is past 65,504 in most rows, and the result is not.
OVERFLOW: Any = {"input": lambda x: 150 * x, "down_proj_weight": lambda w: w / 64, "down_proj_bias": lambda b: 300 * b}
# With eps = 0.01 each guard of the norm has a row that needs it: zeros, ±1e20, and a spread about as small as eps.
EXTREME_ROWS: Any = {"input": lambda x: x * x.new_tensor([0, 1e20, 0.1, 1, 3, 50, 1, 1])[:, None], "eps": 0.01}
FAR_OUT: dict[str, Any] = {"gated": False, "input": lambda x: 1e20 * x, "dtypes": (float32, bfloat16), "only": "ascend"}
CASES = [
    Case("gated_silu", (37, 96, 200), dtypes=(bfloat16, float16, float32), quick=True),
    Case("everything", (2, 19, 70, 150), example=everything, residual_is="input", alpha=0.5, beta=2.0, **IN_EMU),
    Case("gelu", (21, 64, 256), example=ungated, act_mode="gelu", input=lambda x: 3 * x, **IN_EMU),
    Case("gelu_tanh", (21, 48, 80), gated=False, act_mode="gelu_tanh", alpha=3.0, input=lambda x: 2 * x, **IN_EMU),
    Case("gelu_far_out", (2, 16, 16), act_mode="gelu", **FAR_OUT, **IN_EMU),
    Case("gelu_tanh_far_out", (2, 16, 16), act_mode="gelu_tanh", **FAR_OUT, **IN_EMU),
    Case("relu", (21, 33, 47), gated=False, bias=True, act_mode="relu", dtypes=FP16_FIRST, **IN_EMU),
    Case("relu_at_zero", (2, 16, 16), gated=False, act_mode="relu", input=torch.zeros_like, only="ascend", **IN_EMU),
    Case("normed_residual", (21, 48, 80), example=everything, residual_is="normed_input", eps=0.1, beta=-1.5, **IN_EMU),
    Case("norm_without_bias", (21, 48, 80), example=everything, layernorm_bias=None, dtypes=FP16_FIRST, **IN_EMU),
    Case("large_mean", (21, 50, 80), example=ungated, input=lambda x: x + 1000, **IN_EMU),
    Case("extreme_rows", (8, 80, 48), example=ungated, dtypes=(float32, bfloat16), **EXTREME_ROWS, **IN_EMU),
    Case("huge_pair", (1, 80, 48), example=ungated, input=[[1e20, -1e20] + [0] * 78], dtypes=[float32], only="ascend"),
    Case("overflowing_product", (21, 48, 80), bias=True, check_gradients=False, **OVERFLOW),
    Case("overflowing_rows", (3, 16, 24), bias=True, dtypes=[float16], only="ascend", **OVERFLOW, **IN_EMU),
    Case("transposed_weights", (21, 48, 80), residual_is="normed_input", **GPT2, **IN_EMU),
    Case("strided", (40, 40, 40), input=lambda x: x.t(), up_fc_weight=lambda w: w.t(), **IN_EMU),
    Case("many_tokens", (16_500, 20, 40), gated=False, residual_is="input", alpha=0.5, dtypes=[float16], **IN_EMU),
    Case("lone_token", (1, 96, 200), dtypes=[bfloat16], **IN_EMU),
    Case("lone_token_with_biases", (1, 96, 200), bias=True, **IN_EMU),
    Case("one_token", (1, 576, 1536), residual_is="input"),
    Case("no_tokens", (0, 16, 32)),
    Case("no_hidden", (5, 0, 32)),
    Case("no_inner", (5, 16, 0), example=everything, residual_is="input", **IN_EMU),
    Case("llama", (16, 2048, 5632), dtypes=[bfloat16], check_gradients=False),
]

block = partial(example, norm=True)
BENCHMARKS = [
    Case("decode", (16, 2048, 5632), dtypes=[bfloat16], only="ascend"),
    Case("prefill", (1024, 2048, 5632), dtypes=[bfloat16], only="ascend"),
    *(
        Case(f"tokens_{n}", (n, 4096, 14336), example=block, residual_is="input", dtypes=[bfloat16], only="cuda")
        for n in (1, 16, 512, 4096)
    ),
    Case("small_batch", (48, 2048, 8192), dtypes=[bfloat16], only="cuda"),
    Case("training", (4096, 4096, 14336), dtypes=[bfloat16], only="cuda"),
]

TENSORS = (
    "input", "up_fc_weight", "up_fc_bias", "down_proj_weight", "down_proj_bias", "gate_up_proj_weight",
    "gate_up_proj_bias", "layernorm_weight", "layernorm_bias",
)  # fmt: skip

# Tensor parallelism cuts the inner axis, which leaves each process with a part of the sum.
INNER_AXIS = {
    "up_fc_weight": 0,
    "up_fc_bias": 0,
    "gate_up_proj_weight": 0,
    "gate_up_proj_bias": 0,
    "down_proj_weight": 1,
}


def without_bias_and_residual(down_proj_bias: Tensor | None, **_: Any) -> dict[str, Any]:
    return {"beta": 0.0, "down_proj_bias": None if down_proj_bias is None else down_proj_bias * 0}


OPERATOR = Operator(
    infer=infer,
    reference=reference,
    bound=like_pytorch,
    example=example,
    cases=CASES,
    benchmarks=BENCHMARKS,
    flops=flops,
    backward=Backward(of=TENSORS, keeps=keeps),
    autocast="lower_if_mixed",
    sharding=Sharding.rows("input", summed=INNER_AXIS, once=without_bias_and_residual),
)
