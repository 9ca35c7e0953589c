"""SiLU, GELU, SwiGLU and GeGLU in Triton: one kernel, which reads each input once and writes the output once.

The formulas stay accurate in relative terms far into the negative tail. cuda/forward.py takes them from here, and reads
the halves of a packed tensor with no copy.
"""

from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import LOG2_E, read, reciprocal
from tilebook.cuda.launch import laid_out_like
from tilebook.cuda.toolchain import tl, triton

BLOCK = 1024
GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}
# The tanh form of GELU is x * sigmoid(2u), which does not cancel as 1 + tanh(u) does. u = TANH_SCALE * (x + CUBIC x^3).
TANH_SCALE, CUBIC = tl.constexpr(0.7978845608028654), tl.constexpr(0.044715)


@triton.jit
def activation_kernel(
    out: tl.tensor, x: tl.tensor, up: tl.tensor, size: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out = act(x), times `up` unless that is None. It is computed in fp32 and rounded once."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)  # 32 bits would wrap past 2^31 elements
    value, factor = read(x + at, at < size), 1.0
    if up is not None:  # settled when it is compiled
        factor = read(up + at, at < size)
    tl.store(out + at, activate(value, ACTIVATION) * factor, at < size)


# EDIT: the formulas.
@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        return times_sigmoid(x, x * (LOG2_E / 2))
    elif NAME == "gelu_tanh":
        return times_sigmoid(x, tanh_power(x))
    else:
        tl.static_assert(NAME == "gelu", "unknown activation")
        return x * normal(x)[0]


@triton.jit
def times_sigmoid(x: tl.tensor, z: tl.tensor) -> tl.tensor:
    """x / (1 + 4^-z), for z of x's sign. The power is built from its square root, which neither overflows nor
    flushes to zero while the result is still a normal number."""
    root = tl.exp2(-tl.abs(z))
    return tl.where(x < 0, x * root * root, x) * reciprocal(1.0 + root * root)


@triton.jit
def tanh_power(x: tl.tensor) -> tl.tensor:
    return x * (TANH_SCALE * LOG2_E + (TANH_SCALE * LOG2_E * CUBIC) * (x * x))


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


def run(activation: str, out: Tensor, x: Tensor, up: Tensor | None = None) -> None:
    """The kernel walks memory in order, so an input that is not laid out like the output is copied."""
    x, up = laid_out_like(out, x), None if up is None else laid_out_like(out, up)
    activation_kernel[(triton.cdiv(out.numel(), BLOCK),)](out, x, up, out.numel(), activation, BLOCK)


def launch_silu(out: Tensor, x: Tensor) -> None:
    run("silu", out, x)


def launch_gelu(out: Tensor, x: Tensor, approximate: str) -> None:
    run(GELU_FORMS[approximate], out, x)


def launch_swiglu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    run("silu", out, gate, up)


def launch_geglu(out: Tensor, gate: Tensor, up: Tensor, approximate: str) -> None:
    run(GELU_FORMS[approximate], out, gate, up)


if __name__ == "__main__":
    tilebook.main(__file__)
