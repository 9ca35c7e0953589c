"""linspace in Triton. It reads nothing, so its limit is how fast the GPU can fill memory."""

from typing import Any

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.blocks import store_block
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned
from tilebook.cuda.toolchain import tl, triton

# Two 16-byte stores for each thread. A short output is all latency, and spreads better in small blocks.
BLOCK_BYTES = 4096
SMALL_BLOCK = 256


@triton.jit
def read_end(pointer: tl.tensor, number: tl.tensor) -> tl.tensor:
    """An end that lives on the GPU is read here: .item() would make the host wait for it."""
    if pointer is not None:
        number = tl.load(pointer).to(number.dtype)
    return number


@triton.jit(do_not_specialize=["steps"])
def float_kernel(
    out: tl.tensor, start_pointer: tl.tensor, end_pointer: tl.tensor, start: tl.float64, end: tl.float64,
    steps: tl.int64, per_gap: tl.float64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, end = read_end(start_pointer, start), read_end(end_pointer, end)
    step = (end - start) * per_gap
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offset = tl.arange(0, BLOCK)
    near = tl.fma(first.to(tl.float64), step, start)
    if (first > 0) & (first + 2 * BLOCK < steps):
        # fp32 cannot count past 2^24, and fp64 is slow on most GPUs. So fp64 places the block, and fp32 fills it.
        # Clamping at the next block's first value keeps rounding errors from breaking the order.
        far = tl.fma((first + BLOCK).to(tl.float64), step, start).to(tl.float32)
        low, high = tl.minimum(near.to(tl.float32), far), tl.maximum(near.to(tl.float32), far)
        value = tl.fma(offset.to(tl.float32), step.to(tl.float32), near.to(tl.float32))
        tl.store(out + first + offset, tl.clamp(value, low, high, tl.PropagateNan.ALL).to(out.dtype.element_ty))
    else:
        # The blocks at the ends stay in fp64: values that approach an end of 0 must keep their relative precision.
        left = tl.minimum(steps - first, BLOCK + 1).to(tl.int32)
        exact = tl.fma(first.to(tl.float64) + offset.to(tl.float64), step, start).to(tl.float32)
        exact = tl.where(offset == left - 1, end.to(tl.float32), exact)
        store_block(out + first + offset, exact, offset < left, left >= BLOCK)


@triton.jit(do_not_specialize=["start", "end", "steps"])
def integer_kernel(
    out: tl.tensor, start_pointer: tl.tensor, end_pointer: tl.tensor, start: tl.int64, end: tl.int64,
    steps: tl.int64, per_gap: tl.float64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """start + i * (end - start) / gaps, truncated toward zero, exactly. Any float would round 3 down to 2.999..."""
    start, end = read_end(start_pointer, start), read_end(end_pointer, end)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    i = first + tl.arange(0, BLOCK)
    gaps = tl.maximum(steps - 1, 1)
    sign = tl.where(end < start, -1, 1).to(tl.int64)
    span = ((end - start) * sign).to(tl.uint64)  # may need all 64 bits
    stride, rest = (span // gaps.to(tl.uint64)).to(tl.int64), (span % gaps.to(tl.uint64)).to(tl.int64)

    # i * rest may not fit in 64 bits, but fp64 knows its quotient to within one. The remainder that goes with that
    # guess is small, so it comes out right even if the products wrap, and it tells whether the guess is one too high.
    quotient = (i.to(tl.float64) * (rest.to(tl.float64) * per_gap) + 0.5).to(tl.int64)
    remainder = i * rest - quotient * gaps
    quotient -= (remainder < 0).to(tl.int64)

    # That rounds toward `start`. It is toward zero too, unless we are still on our way there.
    value = start + sign * (i * stride + quotient)
    approaching_zero = tl.where(sign > 0, value < 0, value > 0)
    value += tl.where(approaching_zero & (remainder != 0), sign, 0)
    store_block(out + i, value, i < steps, first + BLOCK <= steps)


@planned
def plan(steps: int, dtype: torch.dtype) -> Launch:
    floats = dtype.is_floating_point
    block = (
        min(max(next_power_of_2(steps) // 256, SMALL_BLOCK), BLOCK_BYTES // dtype.itemsize) if floats else SMALL_BLOCK
    )
    kernel = float_kernel if floats else integer_kernel
    return Launch(kernel, cdiv(steps, block), steps=steps, per_gap=1 / max(steps - 1, 1), BLOCK=block)


def pointer_or_number(value: float | Tensor, out: Tensor) -> tuple[Tensor | None, float]:
    kind = float if out.is_floating_point() else int
    return (value, kind(0)) if isinstance(value, Tensor) and value.device == out.device else (None, kind(value))


def launch(out: Tensor, start: float | Tensor, end: float | Tensor, steps: int, *options: Any) -> None:
    start_pointer, first = pointer_or_number(start, out)
    end_pointer, last = pointer_or_number(end if steps > 1 else start, out)  # an unused `end` may be infinite
    plan(int(steps), out.dtype)(out, start_pointer, end_pointer, first, last)


if __name__ == "__main__":
    tilebook.main(__file__)
