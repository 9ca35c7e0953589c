"""Activations on fp32 tiles, accurate in relative terms far into the negative tail. activation and ffn share them."""

from tilebook.cuda.toolchain import INTERPRETED, tl, triton

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions. tl.exp spends three more on results below 1e-38, which this flushes to zero."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 1 ULP. A division spends more on divisors near the ends of fp32's range."""
    if INTERPRETED:
        return 1.0 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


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
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel. Here u = sqrt(2 / pi) * (x + 0.044715 x^3)."""
    slope: tl.constexpr = 0.7978845608028654 * LOG2_E
    return times_sigmoid(x, x * (slope + (slope * 0.044715) * (x * x)))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """x times the normal distribution function. 1 + erf cancels for negative x, so compute the tail itself.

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
    tail = factor * t * tl.exp2(x * x * (-LOG2_E / 2))
    return x * tl.where(x < 0, tail, 1.0 - tail)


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
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # tl.maximum would turn NaN into 0


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        return silu(x)
    elif NAME == "gelu":
        return gelu(x)
    elif NAME == "gelu_bf16":
        return gelu_bf16(x)
    elif NAME == "gelu_tanh":
        return gelu_tanh(x)
    else:
        tl.static_assert(NAME == "relu", "unknown activation")
        return relu(x)
