"""act(up) * gate can overflow fp16 although the block's result does not. So each token's row comes with a scale."""

import torch
from torch import Tensor

from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import activate


@triton.jit
def store_row(
    out: tl.tensor, up: tl.tensor, gate: tl.tensor, width: tl.tensor, shrink: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        at = tl.program_id(0).to(tl.int64) * width + column
        y = read(up + at, column < width)
        if gate is not None:
            y = activate(y, ACTIVATION) * read(gate + at, column < width)
        tl.store(out + at, y * shrink, column < width)
        peaks = tl.maximum(peaks, tl.abs(y))
    return tl.max(peaks)


@triton.jit
def fitting_kernel(
    out: tl.tensor, scales: tl.tensor, up: tl.tensor, gate: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row that overflows is stored again, divided by a power of two."""
    wait_for_previous_kernel(OVERLAP)
    peak, scale = store_row(out, up, gate, width, 1.0, ACTIVATION, BLOCK), 1.0
    if (peak > 65504) & (peak < float("inf")):
        scale = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 16384
        store_row(out, up, gate, width, 1 / scale, ACTIVATION, BLOCK)
    tl.store(scales + tl.program_id(0), scale)


@planned
def plan_fitting(tokens: int, inner: int, activation: str, device: torch.device) -> Launch:
    block = min(next_power_of_2(inner), 2048 if tokens > 512 else 16384)  # with few rows, each must hurry
    overlap = can_overlap(device)
    return Launch(
        fitting_kernel, tokens, width=inner, ACTIVATION=activation, OVERLAP=overlap, BLOCK=block,
        num_warps=min(cdiv(block, 256), 32), launch_pdl=overlap,
    )  # fmt: skip


def fitted(up: Tensor, gate: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    """h in fp16 and fp32 scales, such that h * scales = act(up) * gate. With no gate, `up` is that product already."""
    tokens, inner = up.shape
    h, scales = scratch(up, tokens, inner, torch.float16), scratch(up, tokens, 1, torch.float32)
    plan_fitting(tokens, inner, activation, up.device)(h, scales, up, gate)
    return h, scales
