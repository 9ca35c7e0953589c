"""The feed-forward block in Triton, in three launches: the norm, up and gate with their activation, and down.

A program computes one square of a product. What follows the product is done while that square is still in registers.
cuda/forward.py is faster: it has a kernel for each range of token counts, and cuBLAS for the rest.
"""

from typing import Any

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.toolchain import tl, triton

SIDE = tl.constexpr(64)  # of a program's square, and of the pieces that it multiplies


@triton.jit
def this_square(tokens: tl.tensor, outputs: tl.tensor) -> tl.tuple:
    """This program's tokens as a column, its outputs as a row, and which of those pairs exist."""
    across = tl.cdiv(outputs, SIDE)
    token = (tl.program_id(0) // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    output = (tl.program_id(0) % across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    return token, output, (token < tokens) & (output < outputs)


@triton.jit
def linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    """This program's square of x @ weight.T + bias, in fp32."""
    token, output, _ = this_square(tokens, outputs)
    # Thousands of fp32 additions in a row would lose digits that an fp32 result shows.
    total = tl.zeros((SIDE, SIDE), tl.float64 if x.dtype.element_ty == tl.float32 else tl.float32)
    for start in range(0, depth, SIDE):
        k = start + tl.arange(0, SIDE)
        left = tl.load(x + token * depth + k[None, :], (token < tokens) & (k[None, :] < depth), 0)
        right = tl.load(weight + output * depth + k[:, None], (output < outputs) & (k[:, None] < depth), 0)
        total += tl.dot(left, right.to(left.dtype), input_precision="ieee")  # or fp32 would be cut to TF32
    return biased(total.to(tl.float32), bias, output, outputs)


@triton.jit
def up_kernel(
    h: tl.tensor, kept_up: tl.tensor, kept_gate: tl.tensor, n: tl.tensor, up_weight: tl.tensor, up_bias: tl.tensor,
    gate_weight: tl.tensor, gate_bias: tl.tensor, tokens: tl.tensor, hidden: tl.tensor, inner: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """h = act(up(n)) * gate(n). Which tensors are None is settled when it is compiled."""
    token, output, mask = this_square(tokens, inner)
    at = token * inner + output
    up, gate = linear(n, up_weight, up_bias, tokens, inner, hidden), 1.0
    if kept_up is not None:
        tl.store(kept_up + at, up, mask)
    if gate_weight is not None:
        gate = linear(n, gate_weight, gate_bias, tokens, inner, hidden)
        if kept_gate is not None:
            tl.store(kept_gate + at, gate, mask)
    tl.store(h + at, activate(up, ACTIVATION) * gate, mask)


@triton.jit
def down_kernel(
    out: tl.tensor, h: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, alpha: tl.float32,
    beta: tl.float32, tokens: tl.tensor, hidden: tl.tensor, inner: tl.tensor,
) -> None:  # fmt: skip
    token, output, mask = this_square(tokens, hidden)
    y = linear(h, weight, bias, tokens, hidden, inner)
    if residual is not None:
        y = alpha * y + beta * read(residual + token * hidden + output, mask)
    tl.store(out + token * hidden + output, y, mask)


@triton.jit
def layer_norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.float64, hidden: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token for each program. In fp64 no square overflows, and a large mean costs no digits that count."""
    first, lane = tl.program_id(0) * hidden, tl.arange(0, BLOCK)
    totals, squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for start in range(0, hidden, BLOCK):
        totals += read(x + first + start + lane, start + lane < hidden)
    mean = tl.sum(totals) / hidden
    for start in range(0, hidden, BLOCK):
        inside = start + lane < hidden
        centred = tl.where(inside, read(x + first + start + lane, inside) - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares) / hidden + eps)
    for start in range(0, hidden, BLOCK):
        column, inside = start + lane, start + lane < hidden
        y = ((read(x + first + column, inside) - mean) * scale).to(tl.float32) * read(weight + column, inside)
        tl.store(out + first + column, biased(y, bias, column, hidden), inside)


@triton.jit
def biased(total: tl.tensor, bias: tl.tensor, output: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += read(bias + output, output < outputs)
    return total


# EDIT: the activations. A matrix product follows them, so only their absolute errors count.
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


def launch_keeping(out: Tensor, up: Tensor | None, gate: Tensor | None, *arguments: Any) -> None:
    """`up` and `gate` receive the two projections, for the backward pass. A tensor that is not contiguous is copied."""
    *tensors, act_mode, residual_is, eps, alpha, beta = arguments
    dense: list[Any] = [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
    x, up_weight, up_bias, down_weight, down_bias, gate_weight, gate_bias, norm_weight, norm_bias = dense
    inner, hidden = up_weight.shape
    if not hidden:  # no gradient depends on them
        return
    tokens, n = x.numel() // hidden, x
    if norm_weight is not None:
        n = torch.empty_like(x)
        layer_norm_kernel[(tokens,)](n, x, norm_weight, norm_bias, float(eps), hidden, BLOCK=1024)
    residual = {"none": None, "input": x, "normed_input": n}[residual_is]

    # act(up) * gate can overflow fp16 although the block's result does not.
    may_overflow = gate_weight is not None and x.dtype == torch.float16
    h = x.new_empty(tokens, inner, dtype=torch.float32 if may_overflow else x.dtype)
    sizes, down = (tokens, hidden, inner), triton.cdiv(tokens, SIDE.value)
    up_kernel[(down * triton.cdiv(inner, SIDE.value),)](
        h, up, gate, n, up_weight, up_bias, gate_weight, gate_bias, *sizes, act_mode
    )
    down_kernel[(down * triton.cdiv(hidden, SIDE.value),)](
        out, h, down_weight, down_bias, residual, float(alpha), float(beta), *sizes
    )


def launch(out: Tensor, *arguments: Any) -> None:
    launch_keeping(out, None, None, *arguments)


if __name__ == "__main__":
    tilebook.main(__file__)
