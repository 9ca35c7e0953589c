"""The feed-forward block's gradients: cuBLAS for the products, and one kernel for all that lies between them.

The forward pass keeps only the up and gate projections. The activation and the norm are cheap to compute again.
For a few tokens, the weights' gradients have a faster kernel of their own (few_tokens_backward.py).
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.flat import block, leftover, over, takes_leftover
from tilebook.cuda.launch import Launch, planned, scratch
from tilebook.cuda.sums import sum_into
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import activate, passing
from .few_tokens_backward import outer_products
from .norm import normed
from .norm_backward import norm_backward
from .overflow import fitted


@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    share, change = passing(x, NAME)
    return share if NAME == "relu" else share + x * change


@triton.jit
def step(
    grad_h: tl.tensor, grad_gate: tl.tensor, h: tl.tensor, up: tl.tensor, gate: tl.tensor, alpha: tl.float32,
    ACTIVATION: tl.constexpr, at: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    grad, value, factor = alpha * read(grad_h + at, mask), read(up + at, mask), 1.0
    if gate is not None:
        factor = read(gate + at, mask)
        tl.store(grad_gate + at, grad * activate(value, ACTIVATION), mask)
    tl.store(grad_h + at, grad * factor * slope(value, ACTIVATION), mask)
    if h is not None:
        tl.store(h + at, activate(value, ACTIVATION) * factor, mask)


@triton.jit
def middle_kernel(
    grad_h: tl.tensor, grad_gate: tl.tensor, h: tl.tensor, up: tl.tensor, gate: tl.tensor, alpha: tl.float32,
    size: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Back through h = act(up) * gate, whose gradient is alpha * grad_h. That of `up` takes grad_h's place."""
    if takes_leftover(size, BLOCK):
        step(grad_h, grad_gate, h, up, gate, alpha, ACTIVATION, *leftover(size))
    else:
        step(grad_h, grad_gate, h, up, gate, alpha, ACTIVATION, *block(size, BLOCK))


@planned
def plan_middle(size: int, activation: str, itemsize: int) -> Launch:
    return over(middle_kernel, size, itemsize, ACTIVATION=activation)


@contextlib.contextmanager
def summing_in_fp32(dtype: torch.dtype) -> Iterator[None]:
    """By default PyTorch lets cuBLAS add the parts of a long 16-bit sum in 16 bits."""
    setting = f"allow_{'fp16' if dtype == torch.float16 else 'bf16'}_reduced_precision_reduction"
    if not getattr(torch.backends.cuda.matmul, setting):
        yield
        return
    setattr(torch.backends.cuda.matmul, setting, False)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, setting, True)


def layer_gradients(weight: Tensor | None, bias: Tensor | None, grad: Tensor, x: Tensor, scale: float = 1.0) -> None:
    """Those of a linear layer with input x, whose output's gradient is scale * grad."""
    if weight is not None and not outer_products(weight, grad, x, scale):
        with summing_in_fp32(x.dtype):
            weight.addmm_(grad.T, x, beta=0, alpha=scale)
    if bias is not None:
        sum_into(bias, grad, scale=scale)


@torch.no_grad()
def launch(
    grad_input: Tensor | None, grad_up_weight: Tensor | None, grad_up_bias: Tensor | None,
    grad_down_weight: Tensor | None, grad_down_bias: Tensor | None, grad_gate_weight: Tensor | None,
    grad_gate_bias: Tensor | None, grad_norm_weight: Tensor | None, grad_norm_bias: Tensor | None, grad_out: Tensor,
    up: Tensor, kept_gate: Tensor, input: Tensor, up_weight: Tensor, up_bias: Tensor | None, down_weight: Tensor,
    down_bias: Tensor | None, gate_weight: Tensor | None, gate_bias: Tensor | None, norm_weight: Tensor | None,
    norm_bias: Tensor | None, act_mode: str, residual_is: str, eps: float, alpha: float, beta: float,
) -> None:  # fmt: skip
    (tokens, inner), hidden, dtype = up.shape, input.shape[-1], input.dtype
    x = n = input.reshape(tokens, hidden)
    grad, up = grad_out.reshape(tokens, hidden).contiguous(), up.contiguous()
    gate = None if gate_weight is None else kept_gate.contiguous()
    alpha = 1.0 if residual_is == "none" else float(alpha)

    grad_up = torch.mm(grad, down_weight, out=scratch(x, tokens, inner, dtype))
    grad_gate = None if gate is None else scratch(x, tokens, inner, dtype)
    may_overflow = gate is not None and dtype == torch.float16
    h = None if grad_down_weight is None or may_overflow else scratch(x, tokens, inner, dtype)
    plan_middle(up.numel(), act_mode, up.itemsize)(grad_up, grad_gate, h, up, gate, alpha)
    scaled_grad = grad
    if may_overflow and grad_down_weight is not None:
        h, scales = fitted(up, gate, act_mode)
        scaled_grad = torch.mul(grad, scales, out=torch.empty_like(grad))
    if h is not None:
        layer_gradients(grad_down_weight, None, scaled_grad, h, alpha)
    layer_gradients(None, grad_down_bias, grad, grad, alpha)
    del h

    if norm_weight is not None:
        norm_weight = norm_weight.contiguous()
        n = normed(x, norm_weight, None if norm_bias is None else norm_bias.contiguous(), eps)
    layer_gradients(grad_up_weight, grad_up_bias, grad_up, n)
    if grad_gate is not None:
        layer_gradients(grad_gate_weight, grad_gate_bias, grad_gate, n)

    if grad_input is None and grad_norm_weight is None and grad_norm_bias is None:
        return
    grad_n = scratch(x, tokens, hidden, dtype) if n is not x or grad_input is None else grad_input.view(tokens, hidden)
    past_norm = residual_is == "input" and n is not x  # the residual's gradient then joins after the norm's
    torch.addmm(grad, grad_up, up_weight, beta=0 if residual_is == "none" or past_norm else beta, out=grad_n)
    if grad_gate is not None and gate_weight is not None:
        grad_n.addmm_(grad_gate, gate_weight)
    if norm_weight is not None:
        gradients = grad_input, grad_norm_weight, grad_norm_bias
        norm_backward(*gradients, grad_n, grad if past_norm else None, x, norm_weight, beta, eps)


if __name__ == "__main__":
    tilebook.main(__file__)
