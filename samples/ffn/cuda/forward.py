"""The feed-forward block at speed. The general way is here: cuBLAS for the products, and small kernels between them.

Three cases have faster kernels of their own. With one token or a few, the time goes into reading the weights
(one_token.py, few_tokens.py). With many, up and gate can meet in registers (many_tokens.py).
"""

from typing import Any

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.flat import block, leftover, over, takes_leftover
from tilebook.cuda.launch import Launch, planned, scratch
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import activate
from .ending import plan_ending, strides_of
from .few_tokens import FEW_TOKENS, few_tokens
from .many_tokens import many_tokens
from .norm import normed
from .one_token import one_token
from .overflow import fitted


@triton.jit
def step(
    h: tl.tensor, up: tl.tensor, gate: tl.tensor, ACTIVATION: tl.constexpr, at: tl.tensor, mask: tl.tensor
) -> None:
    value, factor = read(up + at, mask), 1.0
    if gate is not None:
        factor = read(gate + at, mask)
    tl.store(h + at, activate(value, ACTIVATION) * factor, mask)


@triton.jit
def activation_kernel(
    h: tl.tensor, up: tl.tensor, gate: tl.tensor, size: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """h = act(up), times `gate` unless that is None."""
    if takes_leftover(size, BLOCK):
        step(h, up, gate, ACTIVATION, *leftover(size))
    else:
        step(h, up, gate, ACTIVATION, *block(size, BLOCK))


@planned
def plan_activation(size: int, itemsize: int, activation: str) -> Launch:
    return over(activation_kernel, size, itemsize, ACTIVATION=activation)


@torch.no_grad()
def linear(out: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuBLAS, which in fp32 uses TF32 only if PyTorch's setting says so. With `out`, autocast leaves it alone."""
    out = scratch(x, x.shape[0], weight.shape[0], x.dtype) if out is None else out
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def project_up(
    up: Tensor | None, gate: Tensor | None, n: Tensor, up_weight: Tensor, up_bias: Tensor | None,
    gate_weight: Tensor | None, gate_bias: Tensor | None, activation: str,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """h, and each token's scale if h might overflow. It also fills `up` and `gate`, unless they are None."""
    shape, operands = (n.shape[0], up_weight.shape[0]), (n, up_weight, up_bias, gate_weight, gate_bias, activation)
    if gate_weight is not None and n.dtype == torch.float16:
        up, gate = (scratch(n, *shape, n.dtype) if kept is None else kept for kept in (up, gate))
        if not many_tokens((None, up, gate), *operands):
            up, gate = linear(up, n, up_weight, up_bias), linear(gate, n, gate_weight, gate_bias)
        return fitted(up, gate, activation)
    h = scratch(n, *shape, n.dtype)
    if not many_tokens((h, up, gate), *operands):
        up = linear(h if up is None else up, n, up_weight, up_bias)
        gate = None if gate_weight is None else linear(gate, n, gate_weight, gate_bias)
        plan_activation(h.numel(), h.itemsize, activation)(h, up, gate)
    return h, None


def launch_keeping(
    out: Tensor, up: Tensor | None, gate: Tensor | None, input: Tensor, up_weight: Tensor, up_bias: Tensor | None,
    down_weight: Tensor, down_bias: Tensor | None, gate_weight: Tensor | None, gate_bias: Tensor | None,
    norm_weight: Tensor | None, norm_bias: Tensor | None, act_mode: str, residual_is: str, eps: float, alpha: float,
    beta: float,
) -> None:  # fmt: skip
    """`up` and `gate` receive the two projections, for the backward pass."""
    inner, hidden = up_weight.shape
    if not hidden:  # no gradient depends on them
        return
    x = n = input if input.dim() == 2 else input.reshape(-1, hidden)
    tokens, alpha, beta = x.shape[0], float(alpha), float(beta)
    up_bias, down_bias, gate_bias, norm_weight, norm_bias = [
        v if v is None else v.contiguous() for v in (up_bias, down_bias, gate_bias, norm_weight, norm_bias)
    ]
    if norm_weight is not None:
        n = normed(x, norm_weight, norm_bias, eps)
    residual = None if residual_is == "none" else x if residual_is == "input" else n

    gate, strides = None if gate_weight is None else gate, up_weight.stride()
    weights_alike = gate_weight is None or (gate_weight.stride() == strides and strides[1] == 1)
    if tokens <= FEW_TOKENS and inner and weights_alike:
        operands = n, up_weight, up_bias, down_weight, down_bias, gate_weight, gate_bias, residual
        if up is None and tokens == strides[1] == down_weight.stride(1) == 1:
            return one_token(out, *operands, act_mode, alpha, beta, early=n is not x)
        if x.itemsize == 2:  # tensor cores have no full fp32
            return few_tokens(out, *operands, act_mode, alpha, beta, up, gate)

    h, scales = project_up(up, gate, n, up_weight, up_bias, gate_weight, gate_bias, act_mode)
    early_bias, late_bias = (down_bias, None) if scales is None else (None, down_bias)
    linear(out.view(tokens, hidden), h, down_weight, early_bias)
    if scales is not None or residual is not None:
        plan_ending(tokens, hidden, 1, strides_of(residual), x.device)(
            out, out, scales, late_bias, residual, alpha, beta
        )


def launch(out: Tensor, *arguments: Any) -> None:
    launch_keeping(out, None, None, *arguments)


if __name__ == "__main__":
    tilebook.main(__file__)
