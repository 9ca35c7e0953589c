"""Either projection for a single token. All the time goes into reading the weights, and no tensor core is needed."""

import torch
from torch import Tensor

from tilebook.cuda.arithmetic import read
from tilebook.cuda.launch import Launch, cdiv, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, let_next_kernel_start, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import activate, biased
from .ending import ABSENT, Strides, strides_of, with_residual


@triton.jit
def one_token_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, gate_weight: tl.tensor, gate_bias: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, alpha: tl.float32, beta: tl.float32, shape: tl.tuple, strides: tl.tuple,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes a few outputs. Absent operands are None."""
    _, outputs, depth = shape
    x_strides, weight_strides, residual_strides = strides
    output = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    total, gate = tl.zeros((OUTPUTS, DEPTH), tl.float32), tl.zeros((OUTPUTS, DEPTH), tl.float32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH).to(tl.int64)[None, :]
        at, mask = output * weight_strides[0] + k * weight_strides[1], (output < outputs) & (k < depth)
        weights = tl.load(weight + at, mask, 0, eviction_policy="evict_first")
        if gate_weight is not None:
            gates = tl.load(gate_weight + at, mask, 0, eviction_policy="evict_first")
        wait_for_previous_kernel(OVERLAP)  # the weights are on their way meanwhile
        values = read(x + k * x_strides[1], k < depth)
        total += weights.to(tl.float32) * values
        if gate_weight is not None:
            gate += gates.to(tl.float32) * values
    let_next_kernel_start(OVERLAP)

    y = biased(tl.sum(total, 1, keep_dims=True), bias, output, outputs)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    if gate_weight is not None:
        y *= biased(tl.sum(gate, 1, keep_dims=True), gate_bias, output, outputs)
    y = with_residual(y, residual, alpha, beta, residual_strides, 0, output, output < outputs)
    tl.store(out + output, y, output < outputs)


@planned
def plan_one(
    shape: tuple[int, int, int], strides: tuple[Strides, ...], activation: str | None, early: bool, device: torch.device
) -> Launch:
    """Thousands of short programs. `early` says that the kernel before is ours, and so does not write the weights."""
    _, outputs, depth = shape
    if depth > 4096 and activation is None:
        width, step, warps = 4, 2048, 8
    elif depth % 2048 == 0:
        width, step, warps = (1, 4096, 4) if depth == 4096 else (2, 2048, 4)
    else:  # shorter steps waste less of the last
        width, step, warps = 2, min(next_power_of_2(depth), 1024), 4
    overlap = can_overlap(device)
    return Launch(
        one_token_kernel, cdiv(outputs, width), shape=shape, strides=strides, ACTIVATION=activation, OUTPUTS=width,
        DEPTH=step, OVERLAP=overlap, launch_pdl=overlap and early, num_warps=warps, num_stages=1,
    )  # fmt: skip


def one_token(
    out: Tensor, n: Tensor, up_weight: Tensor, up_bias: Tensor | None, down_weight: Tensor, down_bias: Tensor | None,
    gate_weight: Tensor | None, gate_bias: Tensor | None, residual: Tensor | None, activation: str, alpha: float,
    beta: float, early: bool,
) -> None:  # fmt: skip
    (inner, hidden), device = up_weight.shape, n.device
    h = scratch(n, 1, inner, torch.float32 if n.dtype == torch.float16 else n.dtype)  # which fp16 might not hold
    start = plan_one((1, inner, hidden), (n.stride(), up_weight.stride(), ABSENT), activation, early, device)
    start(h, n, up_weight, gate_weight, gate_bias, up_bias, None, 1.0, 1.0)
    start = plan_one((1, hidden, inner), ((inner, 1), down_weight.stride(), strides_of(residual)), None, True, device)
    start(out, h, down_weight, None, None, down_bias, residual, alpha, beta)
