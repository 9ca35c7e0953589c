"""Adds up the terms of a weight's gradient in fp32 and in a fixed order, so that it repeats bit for bit.

Atomic additions would save this launch, but they arrive in another order each time.
"""

import torch
from torch import Tensor

from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2, planned
from tilebook.cuda.overlap import can_overlap, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

TILE = 32768
MANY = 2**22  # so many terms are bound by memory. Fewer are all latency, and want small tiles and many threads.


@triton.jit
def sum_kernel(
    out: tl.tensor, terms: tl.tensor, scale: tl.float32, rows: tl.tensor, count: tl.tensor, run: tl.tensor,
    OVERLAP: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    total = tl.zeros((ROWS, COUNT, RUN), tl.float32)
    wait_for_previous_kernel(OVERLAP)
    for top in range(0, rows, ROWS):
        for left in range(0, run, RUN):
            row, place = top + tl.arange(0, ROWS)[:, None, None], left + tl.arange(0, RUN)[None, None, :]
            mask = (row < rows) & (index[None, :, None] < count) & (place < run)
            total += tl.load(terms + (row.to(tl.int64) * count + index[None, :, None]) * run + place, mask, 0)
    tl.store(out + index, scale * tl.sum(tl.sum(total, 2), 0), index < count)


@planned
def _plan(rows: int, count: int, run: int, device: torch.device) -> Launch:
    length, multiprocessors = min(next_power_of_2(run), 1024), gpu(device).multiprocessors
    is_many = rows * count * run >= MANY
    # Up to 64 neighbours in memory, and no more than leaves a program for each multiprocessor.
    neighbours = min(max(next_power_of_2(count * length // multiprocessors) // 2, 16 if is_many else 4), 64)
    width = min(cdiv(neighbours, length), next_power_of_2(count))
    if is_many:
        tile, per_thread = TILE, 16
    elif cdiv(count, width) > multiprocessors:  # several programs share a multiprocessor
        tile, per_thread = 1024, 4
    else:
        tile, per_thread = 4096, 8
    height, overlap = min(next_power_of_2(rows), tile // (width * length)), can_overlap(device)
    return Launch(
        sum_kernel, cdiv(count, width), rows=rows, count=count, run=run, OVERLAP=overlap, ROWS=height, COUNT=width,
        RUN=length, launch_pdl=overlap, num_warps=min(cdiv(height * width * length, 32 * per_thread), 32),
    )  # fmt: skip


def sum_into(out: Tensor, terms: Tensor, run: int = 1, scale: float = 1.0) -> None:
    """out = scale * terms.view(-1, out.numel(), run).sum((0, 2)), for contiguous tensors. No terms give zeros."""
    if count := out.numel():
        _plan(terms.numel() // (count * run), count, run, out.device)(out, terms, float(scale))
