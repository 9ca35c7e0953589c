"""The activations and their slopes on fp32 tiles, accurate in relative terms far into the negative tail."""

import torch

from tilebook.cuda.arithmetic import LOG2_E, reciprocal
from tilebook.cuda.toolchain import tl, triton

# The tanh form of GELU is x * sigmoid(2u), which does not cancel as 1 + tanh(u) does. u = TANH_SCALE * (x + CUBIC x^3).
TANH_SCALE, CUBIC = tl.constexpr(0.7978845608028654), tl.constexpr(0.044715)


@triton.jit
def times_sigmoid(x: tl.tensor, z: tl.tensor) -> tl.tensor:
    """x / (1 + 4^-z), for z of x's sign. The power is built from its square root, which neither overflows nor
    flushes to zero while the result is still a normal number."""
    root = tl.exp2(-tl.abs(z))
    return tl.where(x < 0, x * root * root, x) * reciprocal(1.0 + root * root)


@triton.jit
def slope_of_times_sigmoid(x: tl.tensor, z: tl.tensor, z_slope: tl.tensor) -> tl.tensor:
    """With s = 1 / (1 + 4^-z), it is s + x s (1 - s) ln(4) dz/dx. The smaller of s and 1 - s is formed directly."""
    root = tl.exp2(-tl.abs(z))
    larger = reciprocal(1.0 + root * root)
    smaller = root * root * larger
    return tl.where(x < 0, smaller, larger) + (x * smaller) * (larger * z_slope * (2 / LOG2_E))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return times_sigmoid(x, x * (LOG2_E / 2))


@triton.jit
def tanh_power(x: tl.tensor) -> tl.tensor:
    return x * (TANH_SCALE * LOG2_E + (TANH_SCALE * LOG2_E * CUBIC) * (x * x))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return times_sigmoid(x, tanh_power(x))


@triton.jit
def normal(x: tl.tensor) -> tl.tuple:
    """The normal distribution function, and exp(-x^2 / 2). 1 + erf cancels for negative x, so compute the tail itself.

    The tail beyond |x| is exp(-x^2 / 2) times a smooth factor. The polynomial is a minimax fit of that factor in
    t = 1 / (1 + 0.3 |x|), within 1.7e-7 relative up to |x| = 14.5, where fp32 ends.
    """
    t = reciprocal(1.0 + 0.3 * tl.abs(x))
    factor = 0.0354271545 * t - 0.156172361
    factor = factor * t + 0.204580099
    factor = factor * t - 0.0520548636
    factor = factor * t + 0.127702526
    factor = factor * t + 0.100172744
    factor = factor * t + 0.120712646
    factor = factor * t + 0.119631974
    bell = tl.exp2(x * x * (-LOG2_E / 2))
    tail = factor * t * bell
    return tl.where(x < 0, tail, 1.0 - tail), bell


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * normal(x)[0]


@triton.jit
def gelu_bf16(x: tl.tensor) -> tl.tensor:
    """gelu to a tenth of bf16's last place, in two thirds of the instructions: memory then stays the limit.

    The polynomial is a minimax fit of the tail's base-2 logarithm. Past |x| = 14 it keeps falling, so the tail is 0.
    """
    a = tl.abs(x)
    power = -3.85357725e-07 * a + 2.08736657e-05
    power = power * a - 0.000473073273
    power = power * a + 0.00593099561
    power = power * a - 0.0465063789
    power = power * a - 0.468489813
    power = power * a - 1.14672388
    tail = tl.exp2(power * a - 1.0)
    return x * tl.where(x < 0, tail, 1.0 - tail)


# EDIT: the formulas and their slopes.
@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        return silu(x)
    elif NAME == "gelu_tanh":
        return gelu_tanh(x)
    elif NAME == "gelu_bf16":
        return gelu_bf16(x)
    else:
        tl.static_assert(NAME == "gelu", "unknown activation")
        return gelu(x)


@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The derivative of `activate`. The compiler shares the work that the two have in common."""
    if NAME == "silu":
        return slope_of_times_sigmoid(x, x * (LOG2_E / 2), LOG2_E / 2)
    elif NAME == "gelu_tanh":
        square = tl.minimum(x * x, 1e4)  # far out the sigmoid is flat, and its 0 must not meet an overflow
        return slope_of_times_sigmoid(x, tanh_power(x), TANH_SCALE * LOG2_E * (1 + 3 * CUBIC * square))
    else:
        tl.static_assert(NAME == "gelu", "unknown activation")
        below, bell = normal(x)
        return below + x * bell * 0.3989422804014327  # 1 / sqrt(2 pi)


def gelu_form(approximate: str, dtype: torch.dtype = torch.float32) -> str:
    if approximate == "tanh":
        return "gelu_tanh"
    return "gelu_bf16" if dtype == torch.bfloat16 else "gelu"
