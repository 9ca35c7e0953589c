"""PReLU in Triton. The kernel walks memory in order, whatever the layout, and works out each element's channel.

That takes two divisions for each element. cuda/forward.py shares them among neighbours.
"""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import gpu, laid_out_like
from tilebook.cuda.toolchain import tl, triton
from tilebook.errors import UnsupportedError

BLOCK = 1024
# Past its largest value, e4m3fn saturates in newer versions of PyTorch and turns into NaN in older ones.
E4M3_SATURATES = tl.constexpr(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().item() == 448)


@triton.jit
def prelu_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, size: tl.tensor, run: tl.tensor, channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`run` elements in a row share a channel: a whole plane in NCHW, a single element in channels_last."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)  # 32 bits would wrap past 2^31 elements
    value, slope = read(x + at, at < size), read(weight + at // run % channels, at < size)
    tl.store(out + at, prelu(value, slope, out.dtype.element_ty), at < size)


@triton.jit
def prelu(x: tl.tensor, slope: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    # EDIT: the formula. A select, where max(x, 0) + w * min(x, 0) would lose NaN and the sign of a zero.
    return rounded(tl.where(x > 0, x, slope * x), dtype)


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


def require_support(dtype: torch.dtype, device: torch.device) -> None:
    if dtype == torch.float8_e4m3fn and gpu(device).capability < (8, 9):
        raise UnsupportedError("prelu in e4m3fn needs a GPU of compute capability 8.9 or later. Use e5m2 or fp16.")


def launch(out: Tensor, x: Tensor, weight: Tensor) -> None:
    require_support(out.dtype, out.device)
    x = laid_out_like(out, x)  # a copy only if x has gaps: otherwise the output took its layout
    size, channels = out.numel(), weight.numel()
    prelu_kernel[(triton.cdiv(size, BLOCK),)](out, x, weight.contiguous(), size, run_of(out, channels), channels, BLOCK)


if __name__ == "__main__":
    tilebook.main(__file__)
