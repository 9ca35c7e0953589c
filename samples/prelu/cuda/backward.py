"""PReLU's gradients in Triton, in one pass over x and the output's gradient.

In any layout the channels repeat along memory with some period. Cut into rows of that length, memory is a matrix in
which each column has one channel. Each program sums a strip of a few columns, and a second launch adds up the strips.
Small tensors and planes of an odd size are faster with a program for each channel (channels_backward.py).
"""

import math

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.launch import Launch, cdiv, gpu, index_type, laid_out_like, planned, scratch
from tilebook.cuda.overlap import can_overlap, wait_for_previous_kernel
from tilebook.cuda.sums import sum_into
from tilebook.cuda.toolchain import tl, triton

from ..prelu_cuda import run_of
from .channels_backward import by_channel
from .formulas import gradients

BLOCK_BYTES = 2048
PROGRAMS = 8  # for each multiprocessor


@triton.jit
def prelu_backward_kernel(
    grad_x: tl.tensor, sums: tl.tensor, grad_out: tl.tensor, x: tl.tensor, weight: tl.tensor, size: tl.tensor,
    width: tl.tensor, channels: tl.tensor, run: tl.tensor, rows: tl.tensor,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, INDEX: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A strip is `rows` high. It leaves one sum for each GROUP of columns. Either result may be None."""
    across = tl.cdiv(width, BLOCK)
    strip, left = (tl.program_id(0) // across).to(INDEX), (tl.program_id(0) % across).to(INDEX) * BLOCK
    column = left + tl.arange(0, BLOCK)
    wait_for_previous_kernel(OVERLAP)
    slope = tl.load(weight + column // run % channels).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    top, whole = strip * rows, size // width
    for row in range(top, tl.minimum(top + rows, whole)):
        total += gradients(grad_x, grad_out, x, slope, row * width + column, column < width)
    if top + rows > whole:  # a short last row goes apart, since a mask on an odd size rules out 16-byte loads
        at = whole * width + column
        total += gradients(grad_x, grad_out, x, slope, at, at < size)
    if sums is not None:
        group, totals = left // GROUP + tl.arange(0, BLOCK // GROUP), tl.sum(total.reshape(BLOCK // GROUP, GROUP), 1)
        tl.store(sums + strip * (width // GROUP) + group, totals, group < width // GROUP)


@planned
def plan(size: int, channels: int, run: int, itemsize: int, device: torch.device) -> tuple[Launch, int, int, int]:
    """The launch, its strips, the sums that each leaves, and how many neighbours among those share a channel."""
    block = BLOCK_BYTES // itemsize
    run = run if channels > 1 else block
    # Several periods make a row of whole blocks, if that leaves enough rows. Or else of whole 16-byte loads.
    widths = (math.lcm(channels * run, block), 16), (math.lcm(channels * run, 16), 3)
    width = next((width for width, least_rows in widths if least_rows * width <= size), channels * run)
    across, down, group = cdiv(width, block), cdiv(size, width), math.gcd(run, block)
    strips = cdiv(down, cdiv(down * across, PROGRAMS * gpu(device).multiprocessors))
    overlap = can_overlap(device)
    return Launch(
        prelu_backward_kernel, strips * across, size=size, width=width, channels=channels, run=run,
        rows=cdiv(down, strips), BLOCK=block, GROUP=group, INDEX=index_type(4 * size), OVERLAP=overlap,
        launch_pdl=overlap,
    ), strips, width // group, run // group  # fmt: skip


def launch(grad_x: Tensor | None, grad_weight: Tensor | None, grad_out: Tensor, x: Tensor, weight: Tensor) -> None:
    layout, channels = torch.empty_like(x) if grad_x is None else grad_x, weight.numel()
    inputs = laid_out_like(layout, grad_out), laid_out_like(layout, x), weight.contiguous()
    if grad_weight is not None and by_channel(grad_x, grad_weight, *inputs):
        return
    start, strips, count, run = plan(x.numel(), channels, run_of(layout, channels), x.itemsize, x.device)
    sums = scratch(x, strips, count, torch.float32)
    start(grad_x, None if grad_weight is None else sums, *inputs)
    if grad_weight is not None:
        if strips * count > 8192 * channels:  # too much for a program for each channel: add the strips up first
            sum_into(totals := scratch(x, 1, count, torch.float32), sums)
            sums = totals
        sum_into(grad_weight, sums, run)


if __name__ == "__main__":
    tilebook.main(__file__)
