"""The activations. Each takes and gives an fp32 tile, and is right in the negative tail."""

import math
from collections.abc import Sequence

import pypto
import torch

# The tanh GELU is x * sigmoid(LINEAR * x + CUBIC * x³).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def silu(x: pypto.Tensor) -> pypto.Tensor:
    # Not x * pypto.sigmoid(x), which forgets a tail's valid shape. Far below zero this is x / inf = -0.
    return x / (pypto.exp(x * -1.0) + 1.0)


def gelu_tanh(x: pypto.Tensor) -> pypto.Tensor:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which neither cancels in the tail nor makes inf / inf.
    return x / (pypto.exp((x * x * -CUBIC - LINEAR) * x) + 1.0)


def gelu_fp32(x: pypto.Tensor) -> pypto.Tensor:
    """x * Φ(x) = max(x, 0) - |x| * Φ(-|x|). PyPTO 0.2.0 has no erf, and 1 + erf would cancel below zero anyway."""
    size = pypto.abs(pypto.minimum(x, 15.0))  # the minimum keeps inf * 0 away from +inf
    return pypto.maximum(x, 0.0) - tail_ratio(pypto.minimum(size, 15.0)) * pypto.exp(x * x * -0.5) * size


def tail_ratio(a: pypto.Tensor) -> pypto.Tensor:
    """Φ(-a) / exp(-a²/2), by our minimax fit on [0, 13.5]. It is good to 4e-7, and no term cancels another."""
    above = polynomial(a, (0.398892331, 2.80542146, 8.51214188, 11.7891883))
    return above / polynomial(a, (1.0, 7.02716842, 22.4185597, 35.8366905, 23.5783852))


# For a 16-bit result, Φ(x) = sigmoid(x * q(|x|)) with a minimax fit of ours for q. Each is within one ULP wherever the
# result, even times a gate's `up`, is a normal number. Further out q keeps growing, so the sigmoid stays at 0 or 1.
def gelu_bf16(x: pypto.Tensor) -> pypto.Tensor:
    """Good to 3.5e-3 relative on ±13.3."""
    q = pypto.sqrt(polynomial(pypto.abs(x), (1.0, 1119.76716, -652.010295, 6958.45465))) + 28.1015728
    return x / (pypto.exp(q * x * -0.0145899307) + 1.0)


def gelu_fp16(x: pypto.Tensor) -> pypto.Tensor:
    """Good to 2.4e-4 relative on ±7.6."""
    fit = -3.0039433e-6, 9.9273563e-5, -1.30877274e-3, 8.3393743e-3, -0.020615946, -0.04899862, -0.010993707, -1.594752
    return x / (pypto.exp(polynomial(pypto.abs(x), fit) * x) + 1.0)


def polynomial(a: pypto.Tensor, coefficients: Sequence[float]) -> pypto.Tensor:
    first, second, *rest = coefficients
    total = (a if first == 1 else a * first) + second
    for coefficient in rest:
        total = total * a + coefficient
    return total


def gelu_form(approximate: str, dtype: torch.dtype) -> str:
    """A 16-bit result needs fewer digits, so it gets a shorter formula."""
    if approximate == "tanh":
        return "gelu_tanh"
    return {torch.bfloat16: "gelu_bf16", torch.float16: "gelu_fp16"}.get(dtype, "gelu_fp32")


# EDIT: each formula, with the number of fp32 tiles that it keeps live at once. `sim` says if that is too few.
FORMULAS = {
    "silu": (silu, 2),
    "gelu_tanh": (gelu_tanh, 2),
    "gelu_fp32": (gelu_fp32, 4),
    "gelu_bf16": (gelu_bf16, 3),
    "gelu_fp16": (gelu_fp16, 3),
}
