"""RMSNorm with a few whole rows in each program's registers, so that each element is read and written once."""

from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned
from tilebook.cuda.toolchain import tl, triton

from .long_rows import left_fp32, long_rows_kernel, stream_row


@triton.jit
def resident_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.float32, rows: tl.tensor, gap: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * ROWS
    row, column = first + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    value = read(x + row * (WIDTH + gap) + column, mask)
    weights = tl.load(weight + column, column < WIDTH)  # before the sum, so that both loads wait for memory together
    # EDIT: the formula.
    square = tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps
    tl.store(out + row * WIDTH + column, value * tl.rsqrt(square) * weights, mask)

    if left_fp32(square, x):  # rare, so it comes last and takes a way that needs few registers
        tl.debug_barrier()
        for again in range(first, tl.minimum(first + ROWS, rows)):
            stream_row(out + again * WIDTH, x + again * (WIDTH + gap), weight, eps, WIDTH, 256)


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
    elements, warps = 2048, min(max(block // 1024, 4), 16)
    if size < 2**19:  # all latency, so spread it over many threads
        elements, warps = (256, 1) if block <= 256 else (512, min(max(block // 512, 4), 16))
    elif width * itemsize % 8:  # single loads are slow, so let several rows share the weight's
        elements, warps = (1024, 1) if block <= 256 else (min(4 * block, 8192 if size >= 2**21 else 2048), warps)
    elif size >= 2**23 and block <= 1024:  # one warp needs no shared memory to sum its rows
        elements, warps = 1024, 1
    height = min(max(elements // block, 1), next_power_of_2(rows))
    return Launch(
        resident_kernel, cdiv(rows, height), rows=rows, gap=gap, WIDTH=width, ROWS=height, BLOCK=block, num_warps=warps
    )


def launch(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    x, gap = as_rows(x)
    plan(out.numel(), weight.numel(), gap, out.itemsize)(out, x, weight.contiguous(), float(eps))


if __name__ == "__main__":
    tilebook.main(__file__)
