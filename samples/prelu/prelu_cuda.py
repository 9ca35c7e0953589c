"""PReLU in Triton. The kernel walks memory in order, whatever the layout, and works out each element's channel."""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.blocks import load_block, store_block
from tilebook.cuda.launch import Launch, cdiv, gpu, index_type, laid_out_like, planned
from tilebook.cuda.toolchain import tl, triton
from tilebook.errors import UnsupportedError

# Two 16-byte loads for each thread.
BLOCK_BYTES = 4096
WARPS = 4

# Past its largest value, e4m3fn saturates in newer versions of PyTorch and turns into NaN in older ones.
E4M3_SATURATES = tl.constexpr(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().item() == 448)


@triton.jit
def rounded(y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round as PyTorch does. The GPU's conversion to fp8 always saturates; the next bit pattern is inf, or NaN."""
    result = y.to(dtype)
    if dtype == tl.float8e5:
        result = (result.to(tl.uint8, bitcast=True) + (tl.abs(y) >= 61440).to(tl.uint8)).to(dtype, bitcast=True)
    if dtype == tl.float8e4nv and not E4M3_SATURATES:
        result = (result.to(tl.uint8, bitcast=True) + (tl.abs(y) > 464).to(tl.uint8)).to(dtype, bitcast=True)
    return result


@triton.jit
def prelu_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, size: tl.tensor, channels: tl.tensor, run: tl.tensor,
    weight_stride: tl.tensor, INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`run` elements in a row share a channel: a whole plane in NCHW, a single element in channels_last."""
    first = tl.program_id(0).to(INDEX) * BLOCK
    index = first + tl.arange(0, BLOCK)
    mask, whole = index < size, size - first >= BLOCK
    value = load_block(x + index, mask, whole)
    # Triton compiles apart for integers that are 1 or a multiple of 16. So with planes of 56x56 it divides once for
    # each 16 bytes, and in channels_last it loads the weights 16 bytes at a time. The remainder needs no mask.
    channel = index // run % channels
    slope = tl.load(weight + channel.to(tl.int64) * weight_stride).to(tl.float32)
    # EDIT: the formula. A select, where max(x, 0) + w * min(x, 0) would lose NaN and the sign of a zero.
    y = tl.where(value > 0, value, slope * value)
    store_block(out + index, rounded(y, out.dtype.element_ty), mask, whole)


@planned
def plan(size: int, channels: int, run: int, weight_stride: int, dtype: torch.dtype, device: torch.device) -> Launch:
    if dtype == torch.float8_e4m3fn and gpu(device).capability < (8, 9):
        raise UnsupportedError("prelu in e4m3fn needs a GPU of compute capability 8.9 or later. Use e5m2 or fp16.")
    block = BLOCK_BYTES // dtype.itemsize
    return Launch(
        prelu_kernel, cdiv(size, block), size=size, channels=channels, run=run, weight_stride=weight_stride,
        INDEX=index_type(size), BLOCK=block, num_warps=WARPS,
    )  # fmt: skip


def launch(out: Tensor, x: Tensor, weight: Tensor) -> None:
    x = laid_out_like(out, x)  # a copy only if x has gaps: otherwise the output took its layout
    channels, strides = weight.numel(), out.stride()
    run, weight_stride = (strides[1 if len(strides) > 1 else 0], weight.stride()[0]) if channels > 1 else (1, 1)
    plan(out.numel(), channels, run, weight_stride, out.dtype, out.device)(out, x, weight)


if __name__ == "__main__":
    tilebook.main(__file__)
