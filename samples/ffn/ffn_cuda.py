"""The feed-forward block in Triton, in the three steps that depend on whole rows: norm, up, down.

With few tokens the time goes into reading the weights. Our own kernel streams them, with the bias, activation, gate
and residual folded in, and each kernel starts while the one before it ends. With many tokens the tensor cores are the
limit. cuBLAS takes the down projection there, and our kernel takes up and gate together, so neither reaches memory.
"""

import torch
from torch import Tensor

import tilebook
from tilebook.cuda.formulas import activate
from tilebook.cuda.launch import Launch, cdiv, gpu, next_power_of_2, planned, scratch
from tilebook.cuda.overlap import can_overlap, let_next_kernel_start, wait_for_previous_kernel
from tilebook.cuda.toolchain import TensorDescriptor, tl, triton

FEW_TOKENS = 64  # up to here, one tile holds all the tokens and streaming the weights beats cuBLAS

Strides = tuple[int, ...]
ABSENT: Strides = (-1, -1)  # the strides of an operand that is None


@triton.jit
def load_or_zero(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.float32, x_strides: tl.tuple,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """LayerNorm of one token. A row that fits one block is loaded once: the compiler merges the three loops."""
    let_next_kernel_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    x += token * x_strides[0]
    lane = tl.arange(0, BLOCK).to(tl.int64)
    guess = 0.0
    for start in range(0, WIDTH, BLOCK):
        guess += tl.sum(load_or_zero(x + (start + lane) * x_strides[1], start + lane < WIDTH) * (1 / WIDTH))
    # Moments about the mean, as E[x^2] - E[x]^2 cancels when the mean is large. `miss` is the mean's rounding error.
    miss, square, small_square = 0.0, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        inside = start + lane < WIDTH
        centred = tl.where(inside, load_or_zero(x + (start + lane) * x_strides[1], inside) - guess, 0.0)
        miss += tl.sum(centred)
        square += tl.sum(centred * centred)
    miss, square = tl.div_rn(miss, 1.0 * WIDTH), square / WIDTH  # exact for a constant row, which must give 0
    scale = tl.rsqrt(tl.maximum(square - miss * miss, 0.0) + eps)
    if square > 1e30:  # the squares may have overflowed: take them again, shrunk by 2^-80
        for start in range(0, WIDTH, BLOCK):
            inside = start + lane < WIDTH
            centred = tl.where(inside, load_or_zero(x + (start + lane) * x_strides[1], inside) - guess - miss, 0.0)
            small_square += tl.sum((centred * 2.0**-80) * (centred * 2.0**-80)) / WIDTH
        scale = tl.where(small_square > 0, tl.rsqrt(small_square) * 2.0**-80, scale)
    for start in range(0, WIDTH, BLOCK):
        column = start + lane
        y = (load_or_zero(x + column * x_strides[1], column < WIDTH) - guess - miss) * scale
        y *= load_or_zero(weight + column, column < WIDTH)
        if bias is not None:
            y += load_or_zero(bias + column, column < WIDTH)
        tl.store(out + token * WIDTH + column, y, column < WIDTH)


@triton.jit
def accumulate(total: tl.tensor, weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """total[output, token] += weights[output, k] x[token, k]. One token needs no tensor core: it sums over k last."""
    if x.shape[0] == 1:
        return total + weights.to(tl.float32) * x.to(tl.float32)
    else:
        # x is fp32 only for fp16's gated product. TF32 is then all that fp16 would keep of it, with fp32's range.
        return tl.dot(weights.to(x.dtype), x.T, total, input_precision="tf32")


@triton.jit
def biased(total: tl.tensor, bias: tl.tensor, output: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += load_or_zero(bias + output, output < outputs)
    return total


@triton.jit
def few_tokens_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate_weight: tl.tensor, gate_bias: tl.tensor,
    residual: tl.tensor, alpha: tl.float32, beta: tl.float32, shape: tl.tuple, strides: tl.tuple,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Either projection, for all tokens and a few outputs: each weight is read once. Absent operands are None."""
    tokens, outputs, depth = shape
    x_strides, weight_strides, gate_strides, residual_strides = strides
    token, k = tl.arange(0, TOKENS).to(tl.int64), tl.arange(0, DEPTH).to(tl.int64)[None, :]
    output = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    x += token[:, None] * x_strides[0]
    weight += output * weight_strides[0]
    if gate_weight is not None:
        gate_weight += output * gate_strides[0]
    wait_for_previous_kernel(OVERLAP and TOKENS > 1)  # Triton runs these loads several turns ahead

    total = tl.zeros((OUTPUTS, DEPTH if TOKENS == 1 else TOKENS), tl.float32)
    gate = tl.zeros_like(total)
    for start in range(0, depth, DEPTH):
        mask = (output < outputs) & (start + k < depth)
        weights = tl.load(weight + (start + k) * weight_strides[1], mask, 0, eviction_policy="evict_first")
        if gate_weight is not None:
            gates = tl.load(gate_weight + (start + k) * gate_strides[1], mask, 0, eviction_policy="evict_first")
        wait_for_previous_kernel(OVERLAP and TOKENS == 1)  # the weights are on their way meanwhile
        values = tl.load(x + (start + k) * x_strides[1], (token[:, None] < tokens) & (start + k < depth), 0)
        total = accumulate(total, weights, values)
        if gate_weight is not None:
            gate = accumulate(gate, gates, values)
    let_next_kernel_start(OVERLAP)
    if TOKENS == 1:
        total, gate = tl.sum(total, 1, keep_dims=True), tl.sum(gate, 1, keep_dims=True)

    # EDIT: the formula.
    y = biased(total, bias, output, outputs)
    mask = (output < outputs) & (token[None, :] < tokens)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    if gate_weight is not None:
        y *= biased(gate, gate_bias, output, outputs)
    if residual is not None:
        r = load_or_zero(residual + token[None, :] * residual_strides[0] + output * residual_strides[1], mask)
        y = alpha * y + beta * r
    if TOKENS > 1 and out.dtype.element_ty == tl.float32:
        # Round to TF32's 10 bits here: the tensor cores would just cut the rest off.
        rounded = ((y.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        y = tl.where(tl.abs(y) < 1e38, rounded, y)
    tl.store(out + token[None, :] * outputs + output, y, mask)


@triton.jit(do_not_specialize=["tokens"])  # one compiled kernel for every batch size
def many_tokens_kernel(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, bias: tl.tensor, gate_bias: tl.tensor,
    tokens: tl.tensor, outputs: tl.tensor, depth: tl.tensor, ACTIVATION: tl.constexpr, GATE: tl.constexpr,
) -> None:  # fmt: skip
    """The up projection on Hopper's copy engine and tensor cores. GATE is the gate's place in `weights`, or None.

    Each program stays on its multiprocessor and takes tile after tile, loading the next while it stores the last.
    """
    TOKENS: tl.constexpr = out.block_shape[0]
    OUTPUTS: tl.constexpr = out.block_shape[1]
    DEPTH: tl.constexpr = x.block_shape[1]
    STACKED: tl.constexpr = weights.block_shape[0] * OUTPUTS
    BAND: tl.constexpr = 8
    down, across = tl.cdiv(tokens, TOKENS), tl.cdiv(outputs, OUTPUTS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles are numbered down a band of a few tile rows first, so those that run together share operands in L2.
        band, place = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - band, BAND)
        top, left = (band + place % height) * TOKENS, place // height * OUTPUTS
        total = tl.zeros((TOKENS, STACKED), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            stacked = weights.load([0, left, step * DEPTH]).reshape(STACKED, DEPTH)
            total = tl.dot(x.load([top, step * DEPTH]), stacked.T, total)

        output = left + tl.arange(0, OUTPUTS)[None, :]
        if GATE is None:
            y = activate(biased(total, bias, output, outputs), ACTIVATION)
        else:
            up, gate = total.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1).split()
            if GATE == 0:
                up, gate = gate, up
            y = activate(biased(up, bias, output, outputs), ACTIVATION) * biased(gate, gate_bias, output, outputs)
        out.store([top, left], y.to(out.dtype))


@triton.jit
def activate_row(
    out: tl.tensor, up: tl.tensor, gate: tl.tensor, width: tl.tensor, shrink: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        at = tl.program_id(0).to(tl.int64) * width + column
        y = activate(load_or_zero(up + at, column < width), ACTIVATION)
        if gate is not None:
            y *= load_or_zero(gate + at, column < width)
        tl.store(out + at, y * shrink, column < width)
        peaks = tl.maximum(peaks, tl.abs(y))
    return tl.max(peaks)


@triton.jit
def activation_kernel(
    out: tl.tensor, up: tl.tensor, gate: tl.tensor, scales: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """act(up) * gate for one token, after cuBLAS. With `scales`, a row that overflows fp16 is stored again, smaller."""
    peak = activate_row(out, up, gate, width, 1.0, ACTIVATION, BLOCK)
    if scales is not None:
        scale = 1.0
        if (peak > 65504) & (peak < float("inf")):
            scale = peak / 32768
            activate_row(out, up, gate, width, 1 / scale, ACTIVATION, BLOCK)
        tl.store(scales + tl.program_id(0), scale)


@triton.jit
def residual_kernel(
    out: tl.tensor, scales: tl.tensor, bias: tl.tensor, residual: tl.tensor, alpha: tl.float32, beta: tl.float32,
    residual_strides: tl.tuple, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All that follows cuBLAS's down projection, in place."""
    across = (width - 1) // BLOCK + 1
    token = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = load_or_zero(out + token * width + column, column < width)
    if scales is not None:
        y = biased(y * tl.load(scales + token), bias, column, width)
    if residual is not None:
        r = load_or_zero(residual + token * residual_strides[0] + column * residual_strides[1], column < width)
        y = alpha * y + beta * r
    tl.store(out + token * width + column, y, column < width)


@planned
def plan_norm(tokens: int, hidden: int, strides: Strides, few: bool, device: torch.device) -> Launch:
    block = min(next_power_of_2(hidden), 8192)
    warps = cdiv(block, 512 if few else 1024)  # with few tokens, only the latency of one row counts
    overlap = few and can_overlap(device)
    return Launch(norm_kernel, tokens, x_strides=strides, WIDTH=hidden, BLOCK=block, OVERLAP=overlap, num_warps=warps)


@planned
def plan_few(
    shape: tuple[int, int, int], strides: tuple[Strides, ...], activation: str | None, x_itemsize: int, early: bool,
    device: torch.device,
) -> Launch:  # fmt: skip
    """`early` says that the kernel before this one is ours, and so does not write the weights."""
    tokens, outputs, depth = shape
    row_major, matrices = strides[1][1] == 1, 1 if strides[2] == ABSENT else 2
    if tokens == 1 and row_major:
        # Thousands of short programs, each with 4,096 weights of a matrix in registers.
        step = min(next_power_of_2(depth), 4096 if depth <= 4096 else 2048)
        height, width, warps, stages = 1, 4096 // step, 4, 1
    else:
        # Every program reads all of x, so take the widest tile that still gives each multiprocessor one.
        height, share = max(next_power_of_2(tokens), 16), outputs / gpu(device).multiprocessors
        if share >= 64:
            width, step, warps, stages = 64, 128, 4, 3
        elif share >= 32 or height * x_itemsize > 32 or not row_major:
            width, step, warps, stages = 32, 256, 4, 5
        else:
            width, step, warps, stages = 16, 512, 2, 3
        while stages * step * (2 * matrices * width + x_itemsize * height) > gpu(device).shared_memory:
            step //= 2
        step = min(step, max(next_power_of_2(depth), 16))
    overlap = can_overlap(device)
    return Launch(
        few_tokens_kernel, cdiv(outputs, width), shape=shape, strides=strides, ACTIVATION=activation, TOKENS=height,
        OUTPUTS=width, DEPTH=step, OVERLAP=overlap, launch_pdl=overlap and early, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@planned
def plan_many(
    shape: tuple[int, int, int], activation: str, gate: int | None, device: torch.device
) -> tuple[Launch, int, int]:
    """The launch, and the tokens and outputs in a tile. Either tile's stages fill the 227 KB of shared memory."""
    (tokens, outputs, depth), width = shape, 256 if gate is None else 128
    # A gated tile stores half as much, which leaves room for one more stage.
    height, warps, stages = (64, 4, 4) if tokens <= 192 else (128, 8, 3 if gate is None else 4)
    programs = min(cdiv(tokens, height) * cdiv(outputs, width), gpu(device).multiprocessors)
    return Launch(
        many_tokens_kernel, programs, tokens=tokens, outputs=outputs, depth=depth, ACTIVATION=activation, GATE=gate,
        num_warps=warps, num_stages=stages,
    ), height, width  # fmt: skip


@planned
def plan_activation(tokens: int, inner: int, activation: str) -> Launch:
    return Launch(activation_kernel, tokens, width=inner, ACTIVATION=activation, BLOCK=2048, num_warps=8)


@planned
def plan_residual(tokens: int, hidden: int, strides: Strides) -> Launch:
    return Launch(residual_kernel, tokens * cdiv(hidden, 2048), residual_strides=strides, width=hidden, BLOCK=2048)


def strides_of(tensor: Tensor | None) -> Strides:
    return ABSENT if tensor is None else tensor.stride()


def copy_engine_takes(x: Tensor, weight: Tensor, gate_weight: Tensor | None) -> bool:
    """It wants rows that start on 16-byte boundaries, the output's too, and strides below 2^40 bytes."""
    distance = 16 if gate_weight is None else abs(gate_weight.data_ptr() - weight.data_ptr())
    return (
        gpu(x.device).capability[0] == 9
        and weight.shape[0] % 8 == 0 < weight.shape[0]
        and all(m.stride(1) == 1 and m.stride(0) % 8 == m.data_ptr() % 16 == 0 < m.stride(0) for m in (x, weight))
        and strides_of(gate_weight) in (ABSENT, weight.stride())
        and distance % 16 == 0 < distance < 2**40
    )


def project_many(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gate_weight: Tensor | None, gate_bias: Tensor | None,
    activation: str,
) -> None:  # fmt: skip
    (tokens, depth), outputs = x.shape, weight.shape[0]
    if gate_weight is None:
        first, matrices, distance, gate = weight, 1, weight.stride(0), None
    else:
        # Seen as one [2, outputs, depth] tensor, whose first stride is the distance between them, the two matrices
        # arrive as one tile. One product of double width then reads the tile of x once, not twice.
        distance = (gate_weight.data_ptr() - weight.data_ptr()) // weight.itemsize
        first, matrices, distance, gate = (weight, 2, distance, 1) if distance > 0 else (gate_weight, 2, -distance, 0)
    start, height, width = plan_many((tokens, outputs, depth), activation, gate, x.device)
    weights = TensorDescriptor(
        first, [matrices, outputs, depth], [distance, weight.stride(0), 1], [matrices, width, 64]
    )
    tiles_of = TensorDescriptor.from_tensor
    start(tiles_of(out, [height, width]), tiles_of(x, [height, 64]), weights, bias, gate_bias)


@torch.no_grad()
def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuBLAS, which in fp32 uses TF32 only if PyTorch's setting says so. With `out`, autocast leaves it alone."""
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def launch(
    out: Tensor, input: Tensor, up_weight: Tensor, up_bias: Tensor | None, down_weight: Tensor,
    down_bias: Tensor | None, gate_weight: Tensor | None, gate_bias: Tensor | None, norm_weight: Tensor | None,
    norm_bias: Tensor | None, act_mode: str, residual_is: str, eps: float, alpha: float, beta: float,
) -> None:  # fmt: skip
    inner, hidden = up_weight.shape
    x = n = input if input.dim() == 2 else input.reshape(-1, hidden)
    tokens, dtype, device = x.shape[0], x.dtype, x.device
    up_bias, down_bias, gate_bias, norm_weight, norm_bias = [
        v if v is None else v.contiguous() for v in (up_bias, down_bias, gate_bias, norm_weight, norm_bias)
    ]
    if dtype == torch.float32:  # tensor cores have no full fp32, so more than one token is cuBLAS's job
        few = inner > 0 and tokens == up_weight.stride(1) == down_weight.stride(1) == 1
    else:
        few = inner > 0 and tokens <= FEW_TOKENS
    # up * gate can overflow fp16 although the result does not.
    may_overflow = gate_weight is not None and dtype == torch.float16

    if norm_weight is not None:
        n = scratch(x, tokens, hidden, dtype)
        plan_norm(tokens, hidden, x.stride(), few, device)(n, x, norm_weight, norm_bias, float(eps))
    residual = None if residual_is == "none" else x if residual_is == "input" else n
    h = scratch(x, tokens, inner, torch.float32 if few and may_overflow else dtype)

    if few:
        strides = n.stride(), up_weight.stride(), strides_of(gate_weight), ABSENT
        project = plan_few((tokens, inner, hidden), strides, act_mode, n.itemsize, norm_weight is not None, device)
        project(h, n, up_weight, up_bias, gate_weight, gate_bias, None, 1.0, 1.0)
        strides = (inner, 1), down_weight.stride(), ABSENT, strides_of(residual)
        project = plan_few((tokens, hidden, inner), strides, None, h.itemsize, True, device)
        project(out, h, down_weight, down_bias, None, None, residual, float(alpha), float(beta))
        return

    scales = scratch(x, tokens, 1, torch.float32) if may_overflow else None
    if dtype != torch.float32 and not may_overflow and copy_engine_takes(n, up_weight, gate_weight):
        project_many(h, n, up_weight, up_bias, gate_weight, gate_bias, act_mode)
    else:
        up = linear(torch.empty_like(h) if may_overflow else h, n, up_weight, up_bias)
        gate = None if gate_weight is None else linear(torch.empty_like(h), n, gate_weight, gate_bias)
        plan_activation(tokens, inner, act_mode)(h, up, gate, scales)
    linear(out.view(tokens, hidden), h, down_weight, None if may_overflow else down_bias)
    if may_overflow or residual is not None:
        plan_residual(tokens, hidden, strides_of(residual))(out, scales, down_bias, residual, float(alpha), float(beta))


if __name__ == "__main__":
    tilebook.main(__file__)
