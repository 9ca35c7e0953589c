"""Rows too long for registers, and rows whose squares leave fp32's range.

A program reads such a row twice or three times, out of the cache after the first.
"""

from tilebook.cuda.arithmetic import read
from tilebook.cuda.toolchain import tl, triton


@triton.jit
def rescaling(square: tl.tensor) -> tl.tensor:
    """The factor that brings a row's squares into fp32's range, given their mean as it came out without one."""
    return tl.where(square > 1e30, 2.0**-80, tl.where(square < 1e-30, 2.0**80, 1.0))


@triton.jit
def left_fp32(square: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Whether some row's squares may have overflowed or vanished, which those of fp16 cannot."""
    return x.dtype.element_ty != tl.float16 and tl.max((rescaling(square) != 1).to(tl.int32)) > 0


@triton.jit
def mean_square(x: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value = read(x + column, column < WIDTH) * factor
        total += value * value
    return tl.sum(total) / WIDTH


@triton.jit
def streamed_inverse_rms(x: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    square = mean_square(x, 1.0, WIDTH, BLOCK) + eps
    factor = rescaling(square)
    if factor != 1:
        square = mean_square(x, factor, WIDTH, BLOCK) + eps * factor * factor
    return tl.rsqrt(square) * factor


@triton.jit
def stream_row(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    scale = streamed_inverse_rms(x, eps, WIDTH, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        tl.store(out + column, read(x + column, inside) * scale * read(weight + column, inside), inside)


@triton.jit
def long_rows_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.float32, gap: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    stream_row(out + row * WIDTH, x + row * (WIDTH + gap), weight, eps, WIDTH, BLOCK)


@triton.jit
def means_kernel(
    known: tl.tensor, grad_out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The two numbers that the backward pass needs from a whole row: 1 / rms, and mean(grad_out * weight * x / rms)."""
    row = tl.program_id(0).to(tl.int64)
    scale, total = streamed_inverse_rms(x + row * WIDTH, eps, WIDTH, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        grad = read(grad_out + row * WIDTH + column, column < WIDTH) * read(weight + column, column < WIDTH)
        total += grad * (read(x + row * WIDTH + column, column < WIDTH) * scale)
    tl.store(known + 2 * row, scale)
    tl.store(known + 2 * row + 1, tl.sum(total) / WIDTH)
