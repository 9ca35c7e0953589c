"""The block's elementwise steps on fp32 tiles. A matrix product follows each, so only absolute errors count."""

from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.toolchain import tl, triton


@triton.jit
def biased(total: tl.tensor, bias: tl.tensor, output: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += read(bias + output, output < outputs)
    return total


# EDIT: the activations.
@triton.jit
def passing(x: tl.tensor, NAME: tl.constexpr) -> tl.tuple:
    """Each activation lets a share of x pass. This is that share, and its derivative."""
    if NAME == "relu":
        return tl.where(x <= 0, 0.0, 1.0), 0.0
    elif NAME == "gelu":
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476), 0.3989422804014327 * exp(-0.5 * x * x)
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        square = tl.minimum(x * x, 1e4)  # far out the sigmoid is flat, and its 0 must not meet an overflow
        share = reciprocal(1.0 + exp(-1.5957691216057308 * x * (1.0 + 0.044715 * square)))
        return share, share * (1.0 - share) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * square)
    else:
        tl.static_assert(NAME == "silu", "unknown activation")
        share = reciprocal(1.0 + exp(-x))
        return share, share * (1.0 - share)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        return tl.where(x < 0, 0.0, x)  # right at -inf too. tl.maximum would turn NaN into 0.
    else:
        return x * passing(x, NAME)[0]


@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    share, change = passing(x, NAME)
    return share if NAME == "relu" else share + x * change
