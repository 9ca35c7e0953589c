"""RMSNorm in Triton. Each program holds a few whole rows in registers, so each element is read and written once."""

from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned
from tilebook.cuda.toolchain import tl, triton

from .long_rows_cuda import long_rows_kernel, rescaling


@triton.jit
def rms_norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.float32, rows: tl.tensor, gap: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    value = read(x + row * (WIDTH + gap) + column, mask)
    weights = tl.load(weight + column, column < WIDTH)  # before the sum, so that both loads wait together
    # EDIT: the formula.
    square = tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps
    tl.store(out + row * WIDTH + column, value * tl.rsqrt(square) * weights, mask)
    if left_fp32(square, x):  # rare, and last, so that the store does not wait for the test
        tl.store(out + row * WIDTH + column, value * rescaled_inverse_rms(value, square, eps, WIDTH) * weights, mask)


@triton.jit
def left_fp32(square: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Whether some row's squares may have overflowed or vanished, which those of fp16 cannot."""
    return x.dtype.element_ty != tl.float16 and tl.max((rescaling(square) != 1).to(tl.int32)) > 0


@triton.jit
def rescaled_inverse_rms(value: tl.tensor, square: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr) -> tl.tensor:
    factor = rescaling(square)
    scaled = value * factor
    return tl.rsqrt(tl.sum(scaled * scaled, 1, keep_dims=True) / WIDTH + eps * factor * factor) * factor


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x`, or a copy if its rows are not dense and evenly spaced, and the gap between one row and the next."""
    if x.is_contiguous():
        return x, 0
    matrix = x.reshape(-1, x.shape[-1])
    return (matrix, matrix.stride(0) - x.shape[-1]) if matrix.stride(1) == 1 else (matrix.contiguous(), 0)


@planned
def plan(size: int, width: int, gap: int, itemsize: int) -> Launch:
    rows, block = size // width, next_power_of_2(width)
    if block > (32768 if rows <= 128 else 16384):
        return Launch(long_rows_kernel, rows, gap=gap, WIDTH=width, BLOCK=8192, num_warps=32)
    elements, warps = 1024, min(max(block // 1024, 4), 16)
    if size < 2**19:  # all latency, so spread it over many threads
        elements, warps = 512, min(max(block // 512, 4), 16)
    elif block >= 512 and width * itemsize % 8:  # single loads are slow, so let several rows share the weight's
        elements = min(4 * block, 8192 if size >= 2**21 else 2048)
    elif block <= 1024:  # one warp needs no shared memory to sum its rows
        warps = 1
    height = min(max(elements // block, 1), next_power_of_2(rows))
    return Launch(
        rms_norm_kernel, cdiv(rows, height), rows=rows, gap=gap, WIDTH=width, ROWS=height, BLOCK=block, num_warps=warps
    )


def launch(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    x, gap = as_rows(x)
    plan(out.numel(), weight.numel(), gap, out.itemsize)(out, x, weight.contiguous(), float(eps))


if __name__ == "__main__":
    tilebook.main(__file__)
