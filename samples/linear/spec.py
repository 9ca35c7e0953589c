"""The contracts of two linear layers. A weight is [outputs, inputs], as in nn.Linear.

linear:        y = x @ weight.T + bias
quant_linear:  y = (x @ weight.T) * x_scale * weight_scale + bias, with int8 x and weight summed exactly
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32, int8

from tilebook.spec import (
    FLOATS,
    ArgumentError,
    Backward,
    Case,
    Comparison,
    Operator,
    Shape,
    Sharding,
    cancelling,
    require_dtype,
    require_like,
    require_tensor,
)


# EDIT: the arguments, their checks and the output's shape.
def infer_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require_tensor("x", x)
    require_weight(x, weight)
    if bias is not None:
        require_like("bias", bias, x, weight.shape[:1])
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def infer_quant_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = bfloat16,
) -> Tensor:
    require_tensor("x", x, [int8])
    require_weight(x, weight)
    require_beside("x_scale", x_scale, x, x.shape[:-1], (float32,))
    require_beside("weight_scale", weight_scale, x, weight.shape[:1], (float32,))
    if bias is not None:
        require_beside("bias", bias, x, weight.shape[:1], FLOATS)
    require_dtype("out_dtype", out_dtype, FLOATS)
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=out_dtype)


def require_weight(x: Tensor, weight: Tensor) -> None:
    require_like("weight", weight, x)
    if x.dim() == 0:
        raise ArgumentError("x: expected shape [..., inputs], got a 0-d tensor")
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ArgumentError(f"weight: expected shape [outputs, {x.shape[-1]}], got {list(weight.shape)}")


def require_beside(name: str, value: Tensor, x: Tensor, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> None:
    """On the device of `x`, in a dtype of its own."""
    require_tensor(name, value, dtypes)
    require_like(name, value, x.new_empty(0, dtype=value.dtype), shape)


# EDIT: the reference. It is called in fp64 for the right answer, and in the input's dtype as the peer.
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


# EDIT: the int8 layer's reference.
def quant_linear(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, bias: Tensor | None, **_: Any
) -> Tensor:
    y = F.linear(x.to(x_scale.dtype), weight.to(x_scale.dtype)) * x_scale[..., None] * weight_scale
    return y if bias is None else y + bias


def summed_terms(c: Comparison) -> Tensor:
    x, weight, bias = (c.arguments[name] for name in ("x", "weight", "bias"))
    return F.linear(x.float().abs(), weight.float().abs(), None if bias is None else bias.float().abs())


def product_and_bias(c: Comparison) -> Tensor:
    """The int8 sum is exact, so only the bias can cancel."""
    bias = 0 if c.arguments["bias"] is None else c.arguments["bias"].double()
    return (c.reference - bias).abs() + abs(bias)


def sizes(shape: Shape) -> tuple[list[int], int, int]:
    if len(shape) < 2:
        raise ArgumentError(f"A linear shape is TOKENSxINPUTSxOUTPUTS, such as 16x2048x5632; got {len(shape)} size(s)")
    *tokens, inputs, outputs = shape
    return tokens, inputs, outputs


def example(shape: Shape, dtype: torch.dtype, biased: bool = False) -> dict[str, Any]:
    """A shape is TOKENSxINPUTSxOUTPUTS, with any number of leading axes for the tokens."""
    tokens, inputs, outputs = sizes(shape)
    return {
        "x": (torch.randn(*tokens, inputs) + 0.5).to(dtype),
        "weight": (torch.randn(outputs, inputs) * max(inputs, 1) ** -0.5).to(dtype),
        "bias": torch.randn(outputs).to(dtype) if biased else None,
    }


def int8_example(shape: Shape, dtype: torch.dtype, biased: bool = False) -> dict[str, Any]:
    """The dtype is the output's."""
    tokens, inputs, outputs = sizes(shape)
    return {
        "x": torch.randint(-128, 128, (*tokens, inputs), dtype=int8),
        "weight": torch.randint(-128, 128, (outputs, inputs), dtype=int8),
        "x_scale": (torch.rand(tokens) + 0.5) / 64,
        "weight_scale": (torch.rand(outputs) + 0.5) / 64 * max(inputs, 1) ** -0.5,
        "bias": torch.randn(outputs).to(dtype) if biased else None,
        "out_dtype": dtype,
    }


def flops(x: Tensor, weight: Tensor, **_: Any) -> int:
    return 2 * x.numel() * len(weight)


def transposed(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous().t()


def with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, -tensor], -1)[..., 0]


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
SIXTEEN_BITS_FIRST = (bfloat16, float16, float32)
BOTH = [
    Case("awkward", (2, 37, 301, 150), biased=True, dtypes=SIXTEEN_BITS_FIRST, quick=True),
    Case("no_bias", (70, 64, 96), dtypes=(float16, bfloat16, float32), **IN_EMU),
    Case("gaps", (5, 33, 47), biased=True, x=with_gaps, weight=with_gaps, bias=with_gaps, **IN_EMU),
    Case("no_inputs", (5, 0, 7), biased=True, **IN_EMU),
    Case("no_inputs_or_bias", (5, 0, 7), **IN_EMU),
    Case("no_tokens", (0, 16, 32), biased=True),
    Case("no_outputs", (3, 16, 0), biased=True),
    Case("shallow_bias", (2000, 50, 70), biased=True, dtypes=[float32]),
    Case("one_token", (576, 1536)),
    Case("one_of_each", (1, 1, 1), biased=True, **IN_EMU),
    Case("vocabulary", (3, 32, 70_001), biased=True, dtypes=[float16]),
    Case("llama", (16, 2048, 2048), dtypes=[bfloat16]),
]
TRANSPOSED = [
    Case("transposed_weight", (37, 50, 70), biased=True, weight=transposed, **IN_EMU),
    Case("transposed_input", (37, 50, 70), x=transposed, **IN_EMU),
]
LINEAR_CASES = [
    *BOTH,
    Case("many_tokens", (2 * 8192 + 37, 5, 35), biased=True, dtypes=[bfloat16], **IN_EMU),
    Case("deep", (19, 70_001, 35), biased=True, dtypes=[bfloat16], check_gradients=False, **IN_EMU),
]
QUANT_CASES = [
    *BOTH,
    *TRANSPOSED,
    Case("scales_with_gaps", (5, 33, 47), x_scale=with_gaps, weight_scale=with_gaps, **IN_EMU),
    Case("fp32_bias", (5, 33, 47), biased=True, bias=lambda b: b.float() + 1e-3, dtypes=SIXTEEN_BITS_FIRST),
    # Each sum is about a billion, far past what fp32 counts exactly.
    Case("largest_sums", (3, 65_504, 5), x=lambda x: x.fill_(-128), weight=lambda w: w & 7 | -128),
]

LINEAR = Operator(
    name="linear",
    infer=infer_linear,
    reference=linear,
    bound=cancelling(summed_terms),
    backward=Backward(of=("x", "weight", "bias")),
    example=example,
    cases=LINEAR_CASES,
    benchmarks=[
        Case("decode", (16, 4096, 4096), dtypes=[bfloat16], only="ascend"),
        Case("prefill", (1024, 4096, 4096), dtypes=[bfloat16], only="ascend"),
    ],
    flops=flops,
    autocast="lower",
    sharding=Sharding.rows("x"),
)
QUANT_LINEAR = Operator(
    name="quant_linear",
    infer=infer_quant_linear,
    reference=quant_linear,
    eager=lambda out_dtype, **tensors: quant_linear(**tensors).to(out_dtype),
    bound=cancelling(product_and_bias),
    example=int8_example,
    cases=QUANT_CASES,
    benchmarks=[
        Case("decode", (16, 4096, 4096), dtypes=[bfloat16], only="ascend"),
        Case("prefill", (1024, 4096, 4096), dtypes=[bfloat16], only="ascend", cann_us=95.1),
    ],
    flops=flops,
    sharding=Sharding.rows("x", "x_scale"),
)
