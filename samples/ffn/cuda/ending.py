"""What follows the down projection: out = alpha * (product + bias) + beta * residual."""

import torch
from torch import Tensor

from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, planned
from tilebook.cuda.overlap import can_overlap, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import biased

Strides = tuple[int, ...]
ABSENT: Strides = (-1, -1)  # the strides of an operand that is None


def strides_of(tensor: Tensor | None) -> Strides:
    return ABSENT if tensor is None else tensor.stride()


@triton.jit
def with_residual(
    y: tl.tensor, residual: tl.tensor, alpha: tl.float32, beta: tl.float32, strides: tl.tuple, token: tl.tensor,
    column: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if residual is not None:
        y = alpha * y + beta * read(residual + token * strides[0] + column * strides[1], mask)
    return y


@triton.jit
def ending_kernel(
    out: tl.tensor, parts: tl.tensor, scales: tl.tensor, bias: tl.tensor, residual: tl.tensor, alpha: tl.float32,
    beta: tl.float32, residual_strides: tl.tuple, width: tl.tensor, size: tl.tensor,
    PARTS: tl.constexpr, OVERLAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The product is the sum of PARTS matrices, times each token's scale if there are `scales`. It may be `out`."""
    across = (width - 1) // BLOCK + 1
    token = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous_kernel(OVERLAP)
    if bias is None and residual is None and parts.dtype == out.dtype and tl.load(scales + token) == 1:
        return  # `out` holds the product, which stays as it is
    y = read(parts + token * width + column, column < width)
    for part in tl.static_range(1, PARTS):
        y += read(parts + part * size + token * width + column, column < width)
    if scales is not None:
        y *= tl.load(scales + token)
    y = biased(y, bias, column, width)
    y = with_residual(y, residual, alpha, beta, residual_strides, token, column, column < width)
    tl.store(out + token * width + column, y, column < width)


@planned
def plan_ending(tokens: int, hidden: int, parts: int, strides: Strides, device: torch.device) -> Launch:
    block, overlap = 2048 if tokens > 256 else 512, can_overlap(device)
    return Launch(
        ending_kernel, tokens * cdiv(hidden, block), residual_strides=strides, width=hidden, size=tokens * hidden,
        PARTS=parts, OVERLAP=overlap, BLOCK=block, launch_pdl=overlap,
    )  # fmt: skip
