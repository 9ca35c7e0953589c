"""PReLU's gradients in Triton, in one pass over x and the output's gradient. The weight's is a sum for each channel.

Memory is a series of stretches, each of one channel: planes in NCHW, and single elements in channels_last. A program
follows one channel from stretch to stretch, unless there are very many stretches. Those are short, so that it would
load mostly other channels' values, and a program then takes a strip of neighbouring channels.
"""

import math

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, gpu, index_type, laid_out_like, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, wait_for_previous_kernel
from tilebook.cuda.sums import sum_into
from tilebook.cuda.toolchain import tl, triton

from ..prelu_cuda import rounded, run_of

MANY_STRETCHES = 2**17
SHORT = 8192  # one program takes a channel of so many values in less time than a second launch costs


@triton.jit
def gradients(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, slope: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Stores the gradient of x, unless `grad_x` is None, and returns the terms of the weight's."""
    value, grad = read(x + at, mask), read(grad_out + at, mask)
    # EDIT: the formulas.
    if grad_x is not None:
        tl.store(grad_x + at, rounded(tl.where(value > 0, grad, slope * grad), grad_x.dtype.element_ty), mask)
    return tl.where(value > 0, 0.0, value * grad)


@triton.jit
def channel_kernel(
    grad_x: tl.tensor, sums: tl.tensor, grad_out: tl.tensor, x: tl.tensor, weight: tl.tensor, count: tl.tensor,
    channels: tl.tensor, run: tl.tensor, blocks: tl.tensor,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, INDEX: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A channel's `count` groups lie in stretches of `run`. A part is `blocks` long. `grad_x` may be None.

    A group is GROUP neighbours, which share one division and one load.
    """
    part, channel = (tl.program_id(0) // channels).to(INDEX), (tl.program_id(0) % channels).to(INDEX)
    wait_for_previous_kernel(OVERLAP)
    slope = tl.load(weight + channel).to(tl.float32)
    total = tl.zeros((BLOCK, GROUP), tl.float32)
    for block in range(blocks):
        index = (part * blocks + block) * BLOCK + tl.arange(0, BLOCK)[:, None]
        at = (index + (index // run * (channels - 1) + channel) * run) * GROUP + tl.arange(0, GROUP)[None, :]
        total += gradients(grad_x, grad_out, x, slope, at, index < count)
    tl.store(sums + tl.program_id(0), tl.sum(total))


@planned
def plan_channels(size: int, channels: int, run: int, itemsize: int, device: torch.device) -> tuple[Launch, int]:
    """The launch, and the parts of each channel."""
    count, multiprocessors = size // channels, gpu(device).multiprocessors
    if count <= SHORT:
        block, most_parts = min(next_power_of_2(count), SHORT if channels <= multiprocessors else 2048), 1
    else:
        block, most_parts = 1024, max(32 * multiprocessors // channels, 1)
    blocks = cdiv(cdiv(count, block), most_parts)
    parts = cdiv(count, blocks * block)
    group, overlap = math.gcd(run, block, 16 // itemsize), can_overlap(device)
    return Launch(
        channel_kernel, channels * parts, count=count // group, channels=channels, run=run // group, blocks=blocks,
        BLOCK=block // group, GROUP=group, INDEX=index_type(4 * size), OVERLAP=overlap, launch_pdl=overlap,
        num_warps=min(cdiv(block, 256 if group > 2 else 128), 16),
    ), parts  # fmt: skip


def by_channel(grad_x: Tensor | None, grad_weight: Tensor, grad_out: Tensor, x: Tensor, weight: Tensor) -> None:
    channels = weight.numel()
    start, parts = plan_channels(x.numel(), channels, run_of(x, channels), x.itemsize, x.device)
    sums = grad_weight if parts == 1 else scratch(x, parts, channels, torch.float32)
    start(grad_x, sums, grad_out, x, weight)
    if parts > 1:
        sum_into(grad_weight, sums)


@triton.jit
def strip_kernel(
    grad_x: tl.tensor, sums: tl.tensor, grad_out: tl.tensor, x: tl.tensor, weight: tl.tensor, size: tl.tensor,
    width: tl.tensor, channels: tl.tensor, run: tl.tensor, rows: tl.tensor,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, INDEX: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The channels repeat every `width` elements, so memory is a matrix in which each column has one channel.

    A strip is `rows` high. It leaves one sum for each GROUP of columns. Either result may be None.
    """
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
def plan_strips(
    size: int, channels: int, run: int, itemsize: int, device: torch.device
) -> tuple[Launch, int, int, int]:
    """The launch, its strips, the sums that each leaves, and how many neighbours among those share a channel."""
    block = 2048 // itemsize
    run = run if channels > 1 else block
    # Several periods make a row of whole blocks, if that leaves enough rows. Or else of whole 16-byte loads.
    widths = (math.lcm(channels * run, block), 16), (math.lcm(channels * run, 16), 3)
    width = next((width for width, least_rows in widths if least_rows * width <= size), channels * run)
    across, down, group = cdiv(width, block), cdiv(size, width), math.gcd(run, block)
    strips = cdiv(down, cdiv(down * across, 8 * gpu(device).multiprocessors))
    overlap = can_overlap(device)
    return Launch(
        strip_kernel, strips * across, size=size, width=width, channels=channels, run=run,
        rows=cdiv(down, strips), BLOCK=block, GROUP=group, INDEX=index_type(4 * size), OVERLAP=overlap,
        launch_pdl=overlap,
    ), strips, width // group, run // group  # fmt: skip


def by_strip(grad_x: Tensor | None, grad_weight: Tensor | None, grad_out: Tensor, x: Tensor, weight: Tensor) -> None:
    channels = weight.numel()
    start, strips, count, run = plan_strips(x.numel(), channels, run_of(x, channels), x.itemsize, x.device)
    sums = scratch(x, strips, count, torch.float32)
    start(grad_x, None if grad_weight is None else sums, grad_out, x, weight)
    if grad_weight is not None:
        if strips * count > 8192 * channels:  # too much for a program for each channel: add the strips up first
            sum_into(totals := scratch(x, 1, count, torch.float32), sums)
            sums = totals
        sum_into(grad_weight, sums, run)


def launch(grad_x: Tensor | None, grad_weight: Tensor | None, grad_out: Tensor, x: Tensor, weight: Tensor) -> None:
    layout = torch.empty_like(x) if grad_x is None else grad_x
    inputs = laid_out_like(layout, grad_out), laid_out_like(layout, x), weight.contiguous()
    if grad_weight is not None and x.numel() < MANY_STRETCHES * run_of(layout, weight.numel()):
        by_channel(grad_x, grad_weight, *inputs)
    else:
        by_strip(grad_x, grad_weight, *inputs)


if __name__ == "__main__":
    tilebook.main(__file__)
