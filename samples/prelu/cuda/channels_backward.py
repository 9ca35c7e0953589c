"""PReLU's gradients with a program for each channel, or for each part of a long one.

A short channel is then summed in one launch. And a program leaves one sum, where a strip across planes of an odd size
leaves one for each column.
"""

import math

import torch
from torch import Tensor

from tilebook.cuda.launch import Launch, cdiv, gpu, index_type, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, wait_for_previous_kernel
from tilebook.cuda.sums import sum_into
from tilebook.cuda.toolchain import tl, triton

from ..prelu_cuda import run_of
from .formulas import gradients

SHORT = 8192  # one program takes a channel of so many values in less time than a second launch costs
PROGRAMS = 32  # for each multiprocessor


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
def plan_channels(size: int, channels: int, run: int, itemsize: int, device: torch.device) -> tuple[Launch, int] | None:
    """The launch and the parts of each channel, or None where strips are faster."""
    count, multiprocessors = size // channels, gpu(device).multiprocessors
    if channels > 1 and run * itemsize < 16 and (count > SHORT or size > 2**17):
        return None  # most of what a program loads would be other channels' values
    if size >= 2**22 and (run < 256 or run % 16 == 0):
        return None  # strips leave few sums here, and need no division for each value
    if count <= SHORT:
        block, most_parts = min(next_power_of_2(count), SHORT if channels <= multiprocessors else 2048), 1
    else:
        block, most_parts = 1024, max(PROGRAMS * multiprocessors // channels, 1)
    blocks = cdiv(cdiv(count, block), most_parts)
    parts = cdiv(count, blocks * block)
    group, overlap = math.gcd(run, block, 16 // itemsize), can_overlap(device)
    return Launch(
        channel_kernel, channels * parts, count=count // group, channels=channels, run=run // group, blocks=blocks,
        BLOCK=block // group, GROUP=group, INDEX=index_type(4 * size), OVERLAP=overlap, launch_pdl=overlap,
        num_warps=min(cdiv(block, 256 if group > 2 else 128), 16),
    ), parts  # fmt: skip


def by_channel(grad_x: Tensor | None, grad_weight: Tensor, grad_out: Tensor, x: Tensor, weight: Tensor) -> bool:
    """For tensors of one layout. Returns False, with nothing written, where strips are faster."""
    channels = weight.numel()
    found = plan_channels(x.numel(), channels, run_of(x, channels), x.itemsize, x.device)
    if found is None:
        return False
    start, parts = found
    sums = grad_weight if parts == 1 else scratch(x, parts, channels, torch.float32)
    start(grad_x, sums, grad_out, x, weight)
    if parts > 1:
        sum_into(grad_weight, sums)
    return True
