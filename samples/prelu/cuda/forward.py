"""PReLU with a division for each group of neighbours, and 16-byte accesses whatever the size."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.flat import block, leftover, over, takes_leftover
from tilebook.cuda.launch import Launch, index_type, laid_out_like, next_power_of_2, planned
from tilebook.cuda.toolchain import tl, triton

from ..prelu_cuda import prelu, require_support, run_of


@triton.jit
def step(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, run: tl.tensor, CHANNELS: tl.constexpr, GROUP: tl.constexpr,
    at: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    """`run` elements in a row share a channel: a whole plane in NCHW, a single element in channels_last."""
    value = read(x + at, mask)
    # Divisions are slow, so a GROUP of neighbours shares one. It is no longer than a plane, and so meets at most two.
    UNSIGNED: tl.constexpr = tl.uint32 if at.dtype == tl.int32 else tl.uint64  # a sign makes them slower still
    place, length = at.to(UNSIGNED), tl.cast(run, UNSIGNED)
    plane = place // GROUP * GROUP // length
    if GROUP > 1:
        plane += (place - plane * length >= length).to(UNSIGNED)
    slope = tl.load(weight + plane % CHANNELS).to(tl.float32)
    tl.store(out + at, prelu(value, slope, out.dtype.element_ty), mask)


@triton.jit
def grouped_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, size: tl.tensor, run: tl.tensor,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, LEFTOVER: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if LEFTOVER and takes_leftover(size, BLOCK):  # a short call is faster without the branch
        step(out, x, weight, run, CHANNELS, 1, *leftover(size))
    else:
        step(out, x, weight, run, CHANNELS, GROUP, *block(size, BLOCK, INDEX))


@planned
def plan(size: int, channels: int, run: int, dtype: torch.dtype, device: torch.device) -> Launch:
    require_support(dtype, device)
    # Triton compiles apart for integers that are 1 or a multiple of 16, and shares their divisions by itself.
    group = min(16 // dtype.itemsize, next_power_of_2(run + 1) // 2) if run % 16 else 1
    return over(
        grouped_kernel, size, dtype.itemsize, loads=2, run=run, CHANNELS=channels, GROUP=group, LEFTOVER=size % 16 > 0,
        INDEX=index_type(size),
    )  # fmt: skip


def launch(out: Tensor, x: Tensor, weight: Tensor) -> None:
    x = laid_out_like(out, x)  # a copy only if x has gaps: otherwise the output took its layout
    channels = weight.numel()
    plan(out.numel(), channels, run_of(out, channels), out.dtype, out.device)(out, x, weight.contiguous())


if __name__ == "__main__":
    tilebook.main(__file__)
