"""Either projection for a few tokens. One tile holds them all, so each weight is read once, and that sets the time."""

import torch
from torch import Tensor

from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, let_next_kernel_start, wait_for_previous_kernel
from tilebook.cuda.toolchain import tl, triton

from ..ffn_cuda import activate, biased
from .ending import ABSENT, Strides, plan_ending, strides_of, with_residual
from .overflow import fitted

FEW_TOKENS = 64  # up to here, streaming the weights beats cuBLAS
ROWS = 64  # the least that Hopper's tensor cores take at full speed


@triton.jit
def few_tokens_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, gate_weight: tl.tensor, gate_bias: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, alpha: tl.float32, beta: tl.float32, kept_up: tl.tensor, kept_gate: tl.tensor, shape: tl.tuple,
    strides: tl.tuple, span: tl.tensor,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes ROWS rows of weights, and a `span` of their length. Absent operands are None.

    Where the span is not the whole length, `out` is a stack of partial products. The `kept` tensors receive the two
    projections, for the backward pass.
    """
    tokens, outputs, depth = shape
    x_strides, weight_strides, residual_strides = strides
    OUTPUTS: tl.constexpr = ROWS if gate_weight is None else ROWS // 2
    tiles = tl.cdiv(outputs, OUTPUTS)
    first, part = (tl.program_id(0) % tiles).to(tl.int64) * OUTPUTS, tl.program_id(0) // tiles
    token, row = tl.arange(0, TOKENS).to(tl.int64), tl.arange(0, ROWS)[:, None]
    if gate_weight is not None:  # the tile takes a row of each matrix in turn, so one product serves both
        weight, row = tl.where(row % 2 == 0, weight, gate_weight), row // 2
    weight += (first + row) * weight_strides[0]
    x += token[:, None] * x_strides[0]
    wait_for_previous_kernel(OVERLAP)

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(tl.cdiv(tl.minimum(span, depth - part * span), DEPTH)):
        k = (part * span + step * DEPTH + tl.arange(0, DEPTH)[None, :]).to(tl.int64)
        weights = tl.load(weight + k * weight_strides[1], (first + row < outputs) & (k < depth), 0)
        values = tl.load(x + k * x_strides[1], (token[:, None] < tokens) & (k < depth), 0)
        total = tl.dot(weights, values.T, total)
    let_next_kernel_start(OVERLAP)

    output, token = first + tl.arange(0, OUTPUTS)[:, None], token[None, :]
    mask = (output < outputs) & (token < tokens)
    if gate_weight is not None:
        total, gate = total.reshape(OUTPUTS, 2, TOKENS).permute(0, 2, 1).split()
    y = biased(total, bias, output, outputs)
    if kept_up is not None:
        tl.store(kept_up + token * outputs + output, y, mask)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    if gate_weight is not None:
        gate = biased(gate, gate_bias, output, outputs)
        if kept_gate is not None:
            tl.store(kept_gate + token * outputs + output, gate, mask)
        y *= gate
    y = with_residual(y, residual, alpha, beta, residual_strides, token, output, mask)
    tl.store(out + (part * tokens + token) * outputs + output, y, mask)


@planned
def plan_few(
    shape: tuple[int, int, int], strides: tuple[Strides, ...], activation: str | None, gated: bool, device: torch.device
) -> tuple[Launch, int]:
    """The launch, and its number of partial products. Only the down projection can have several."""
    (tokens, outputs, depth), (multiprocessors, _, shared_memory) = shape, gpu(device)
    tiles, height, parts = cdiv(outputs * (1 + gated), ROWS), max(next_power_of_2(tokens), 16), 1
    if activation is None and tiles < multiprocessors:  # a program for each multiprocessor, or else two
        parts = multiprocessors // tiles
        parts = min(parts if parts * tiles > 0.7 * multiprocessors else 2 * multiprocessors // tiles, 16)
    span = cdiv(cdiv(depth, parts), 128) * 128
    parts = cdiv(depth, span)
    # Where they can, all programs run at once: a second round would leave most multiprocessors idle.
    together = cdiv(tiles * parts, multiprocessors)
    room = (shared_memory // (together if together <= 3 else 1) - 1024) // (2 * (ROWS + height))
    step = 128 if room >= 3 * 128 else 64
    stages = min(max(room // step, 2), 6 if span > (1000 if parts == 1 else 2048) else 4)
    overlap = can_overlap(device)
    return Launch(
        few_tokens_kernel, tiles * parts, shape=shape, strides=strides, span=span, ACTIVATION=activation, TOKENS=height,
        ROWS=ROWS, DEPTH=step, OVERLAP=overlap, launch_pdl=overlap, num_stages=stages,
    ), parts  # fmt: skip


def few_tokens(
    out: Tensor, n: Tensor, up_weight: Tensor, up_bias: Tensor | None, down_weight: Tensor, down_bias: Tensor | None,
    gate_weight: Tensor | None, gate_bias: Tensor | None, residual: Tensor | None, activation: str, alpha: float,
    beta: float, up: Tensor | None = None, gate: Tensor | None = None,
) -> None:  # fmt: skip
    (tokens, hidden), inner, gated, device = n.shape, up_weight.shape[0], gate_weight is not None, n.device
    may_overflow = gated and n.dtype == torch.float16
    h, scales = scratch(n, tokens, inner, torch.float32 if may_overflow else n.dtype), None
    start, _ = plan_few((tokens, inner, hidden), (n.stride(), up_weight.stride(), ABSENT), activation, gated, device)
    start(h, n, up_weight, gate_weight, gate_bias, up_bias, None, 1.0, 1.0, up, gate)
    if may_overflow:
        h, scales = fitted(h, None, activation)

    strides = (inner, 1), down_weight.stride(), strides_of(residual)
    start, parts = plan_few((tokens, hidden, inner), strides, None, False, device)
    if parts == 1 and scales is None:
        start(out, h, down_weight, None, None, down_bias, residual, alpha, beta, None, None)
    else:
        products = scratch(n, parts * tokens, hidden, torch.float32)
        start(products, h, down_weight, None, None, None, None, 1.0, 1.0, None, None)
        plan_ending(tokens, hidden, parts, strides[2], device)(out, products, scales, down_bias, residual, alpha, beta)
