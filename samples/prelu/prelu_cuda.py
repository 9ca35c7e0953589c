"""PReLU in Triton. The kernel walks memory in order, whatever the layout, and works out each element's channel."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.flat import block, leftover, over, takes_leftover
from tilebook.cuda.launch import Launch, gpu, index_type, laid_out_like, next_power_of_2, planned
from tilebook.cuda.toolchain import tl, triton
from tilebook.errors import UnsupportedError

# Past its largest value, e4m3fn saturates in newer versions of PyTorch and turns into NaN in older ones.
E4M3_SATURATES = tl.constexpr(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().item() == 448)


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
    # EDIT: the formula. A select, where max(x, 0) + w * min(x, 0) would lose NaN and the sign of a zero.
    tl.store(out + at, rounded(tl.where(value > 0, value, slope * value), out.dtype.element_ty), mask)


@triton.jit
def prelu_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, size: tl.tensor, run: tl.tensor,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, LEFTOVER: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if LEFTOVER and takes_leftover(size, BLOCK):  # a short call is faster without the branch
        step(out, x, weight, run, CHANNELS, 1, *leftover(size))
    else:
        step(out, x, weight, run, CHANNELS, GROUP, *block(size, BLOCK, INDEX))


@triton.jit
def rounded(y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round as PyTorch does. The GPU's conversion to fp8 always saturates; the next bit pattern is inf, or NaN."""
    result = y.to(dtype)
    if dtype == tl.float8e5:
        result = (result.to(tl.uint8, bitcast=True) + (tl.abs(y) >= 61440).to(tl.uint8)).to(dtype, bitcast=True)
    if dtype == tl.float8e4nv and not E4M3_SATURATES:
        result = (result.to(tl.uint8, bitcast=True) + (tl.abs(y) > 464).to(tl.uint8)).to(dtype, bitcast=True)
    return result


def run_of(x: Tensor, channels: int) -> int:
    """How many neighbours in the memory of `x`, which has no gaps, share a channel."""
    return x.stride()[1 if x.dim() > 1 else 0] if channels > 1 else 1


@planned
def plan(size: int, channels: int, run: int, dtype: torch.dtype, device: torch.device) -> Launch:
    if dtype == torch.float8_e4m3fn and gpu(device).capability < (8, 9):
        raise UnsupportedError("prelu in e4m3fn needs a GPU of compute capability 8.9 or later. Use e5m2 or fp16.")
    # Triton compiles apart for integers that are 1 or a multiple of 16, and shares their divisions by itself.
    group = min(16 // dtype.itemsize, next_power_of_2(run + 1) // 2) if run % 16 else 1
    return over(
        prelu_kernel, size, dtype.itemsize, loads=2, run=run, CHANNELS=channels, GROUP=group, LEFTOVER=size % 16 > 0,
        INDEX=index_type(size),
    )  # fmt: skip


def launch(out: Tensor, x: Tensor, weight: Tensor) -> None:
    x = laid_out_like(out, x)  # a copy only if x has gaps: otherwise the output took its layout
    channels = weight.numel()
    plan(out.numel(), channels, run_of(out, channels), out.dtype, out.device)(out, x, weight.contiguous())


if __name__ == "__main__":
    tilebook.main(__file__)
