"""LayerNorm, a token for each program. A row that fits one block is loaded once: the compiler merges the loops."""

import torch
from torch import Tensor

from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, let_next_kernel_start
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import biased


@triton.jit
def norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.float32, x_strides: tl.tuple,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    x += token * x_strides[0]
    guess, miss, scale = moments(x, x_strides[1], eps, WIDTH, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK).to(tl.int64)
        y = (read(x + column * x_strides[1], column < WIDTH) - guess - miss) * scale
        y *= read(weight + column, column < WIDTH)
        tl.store(out + token * WIDTH + column, biased(y, bias, column, WIDTH), column < WIDTH)


@triton.jit
def moments(x: tl.tensor, stride: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """A row's mean in two parts, a guess and what rounding made it miss, and 1 / sqrt(variance + eps)."""
    lane = tl.arange(0, BLOCK).to(tl.int64)
    guess = 0.0
    for start in range(0, WIDTH, BLOCK):
        guess += tl.sum(read(x + (start + lane) * stride, start + lane < WIDTH) * (1 / WIDTH))
    # Moments about the mean, as E[x^2] - E[x]^2 cancels when the mean is large.
    miss, square, small_square = 0.0, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        inside = start + lane < WIDTH
        centred = tl.where(inside, read(x + (start + lane) * stride, inside) - guess, 0.0)
        miss += tl.sum(centred)
        square += tl.sum(centred * centred)
    miss, square = tl.div_rn(miss, 1.0 * WIDTH), square / WIDTH  # exact for a constant row, which must give 0
    scale = tl.rsqrt(tl.maximum(square - miss * miss, 0.0) + eps)
    if square > 1e30:  # the squares may have overflowed: take them again, shrunk by 2^-80
        for start in range(0, WIDTH, BLOCK):
            inside = start + lane < WIDTH
            centred = tl.where(inside, read(x + (start + lane) * stride, inside) - guess - miss, 0.0)
            small_square += tl.sum((centred * 2.0**-80) * (centred * 2.0**-80)) / WIDTH
        scale = tl.where(small_square > 0, tl.rsqrt(small_square) * 2.0**-80, scale)
    return guess, miss, scale


@planned
def plan_norm(tokens: int, hidden: int, strides: tuple[int, ...], device: torch.device) -> Launch:
    block, few = min(next_power_of_2(hidden), 8192), tokens <= 128
    warps = cdiv(block, 512 if few else 1024)  # with few tokens, only the latency of one row counts
    overlap = few and can_overlap(device)
    return Launch(norm_kernel, tokens, x_strides=strides, WIDTH=hidden, BLOCK=block, OVERLAP=overlap, num_warps=warps)


def normed(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    tokens, hidden = x.shape
    out = scratch(x, tokens, hidden, x.dtype)
    plan_norm(tokens, hidden, x.stride(), x.device)(out, x, weight, bias, float(eps))
    return out
