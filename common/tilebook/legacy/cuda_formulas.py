"""The names that copies of the first release's samples import. New code keeps its formulas in its own sample."""

from tilebook.cuda.arithmetic import LOG2_E, exp, reciprocal
from tilebook.cuda.toolchain import tl, triton

__all__ = ["LOG2_E", "activate", "exp", "gelu", "gelu_bf16", "gelu_tanh", "reciprocal", "relu", "silu", "times_sigmoid"]

# The tanh form of GELU is x * sigmoid(2u), which does not cancel as 1 + tanh(u) does. u = TANH_SCALE * (x + CUBIC x^3).
TANH_SCALE, CUBIC = tl.constexpr(0.7978845608028654), tl.constexpr(0.044715)


@triton.jit
def times_sigmoid(x: tl.tensor, z: tl.tensor) -> tl.tensor:
    """x / (1 + 4^-z), for z of x's sign. The power is built from its square root, which neither overflows nor
    flushes to zero while the result is still a normal number."""
    root = tl.exp2(-tl.abs(z))
    return tl.where(x < 0, x * root * root, x) * reciprocal(1.0 + root * root)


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


@triton.jit
def _activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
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
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return relu(x) if NAME == "relu" else _activate(x, NAME)
