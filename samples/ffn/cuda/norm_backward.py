"""LayerNorm's gradients. With c = (x - mean) * scale and g = grad_n * weight:

grad_x = (g - mean(g) - c * mean(g * c)) * scale,  and grad_weight is grad_n * c summed over tokens.
"""

import torch
from torch import Tensor

from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned, scratch
from tilebook.cuda.sums import sum_into
from tilebook.cuda.toolchain import tl, triton

from .norm import moments


@triton.jit
def norm_backward_kernel(
    grad_x: tl.tensor, terms: tl.tensor, grad_n: tl.tensor, bypass: tl.tensor, x: tl.tensor, weight: tl.tensor,
    beta: tl.float32, eps: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One token. beta * bypass joins grad_x, and `terms` are grad_weight's. Any of those three may be None."""
    row = tl.program_id(0).to(tl.int64) * WIDTH
    guess, miss, scale = moments(x + row, 1, eps, WIDTH, BLOCK)
    mean, along = 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        centred = tl.where(inside, (read(x + row + column, inside) - guess - miss) * scale, 0.0)
        g = read(grad_n + row + column, inside) * read(weight + column, inside)
        mean += tl.sum(g) / WIDTH
        along += tl.sum(g * centred) / WIDTH
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        centred, grad = (read(x + row + column, inside) - guess - miss) * scale, read(grad_n + row + column, inside)
        if grad_x is not None:
            y = (grad * read(weight + column, inside) - mean - centred * along) * scale
            if bypass is not None:
                y += beta * read(bypass + row + column, inside)
            tl.store(grad_x + row + column, y, inside)
        if terms is not None:
            tl.store(terms + row + column, grad * centred, inside)


@planned
def plan_norm_backward(tokens: int, hidden: int) -> Launch:
    block = min(next_power_of_2(hidden), 8192)
    return Launch(norm_backward_kernel, tokens, WIDTH=hidden, BLOCK=block, num_warps=cdiv(block, 512))


def norm_backward(
    grad_x: Tensor | None, grad_weight: Tensor | None, grad_bias: Tensor | None, grad_n: Tensor, bypass: Tensor | None,
    x: Tensor, weight: Tensor, beta: float, eps: float,
) -> None:  # fmt: skip
    tokens, hidden = x.shape
    terms = None if grad_weight is None else scratch(x, tokens, hidden, torch.float32)
    plan_norm_backward(tokens, hidden)(grad_x, terms, grad_n, bypass, x.contiguous(), weight, float(beta), float(eps))
    if grad_weight is not None and terms is not None:
        sum_into(grad_weight, terms)
    if grad_bias is not None:
        sum_into(grad_bias, grad_n)
