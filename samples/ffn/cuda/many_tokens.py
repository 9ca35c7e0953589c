"""The up and gate projections with their activation, on Hopper's copy engine and tensor cores.

The two products meet in registers. cuBLAS would write both to memory, and a third kernel would read them again.
"""

import torch
from torch import Tensor

from tilebook.cuda.launch import Launch, cdiv, gpu, planned
from tilebook.cuda.toolchain import TensorDescriptor, tl, triton

from ..ffn_cuda import activate, biased
from .ending import ABSENT, strides_of

# (tokens, rows of weights): warps, stages, and the time of a multiply-add in such a tile. The largest tile is the most
# efficient, but a smaller one may fill the last round of programs better. The stages fill 227 KB of shared memory.
TILES = {(128, 256): (8, 4, 1.0), (128, 128): (4, 5, 1.06), (64, 256): (4, 4, 1.3), (64, 128): (4, 6, 1.55)}
LAUNCH_COST = 1e9  # in multiply-adds, as is the next
TRIP_COST = 250  # of an element that goes to memory and back


@triton.jit(do_not_specialize=["tokens"])  # one compiled kernel for every batch size
def many_tokens_kernel(
    out: tl.tensor, kept_up: tl.tensor, kept_gate: tl.tensor, x: tl.tensor, weights: tl.tensor, bias: tl.tensor,
    gate_bias: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, depth: tl.tensor,
    ACTIVATION: tl.constexpr, GATE: tl.constexpr,
) -> None:  # fmt: skip
    """GATE is the gate's place in `weights`, or None. Of the three results, those that are None are not stored.

    Each program stays on its multiprocessor and takes tile after tile, loading the next while it stores the last.
    """
    TOKENS: tl.constexpr = x.block_shape[0]
    OUTPUTS: tl.constexpr = weights.block_shape[1]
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
        up, gate = total, 1.0
        if GATE is not None:
            up, gate = total.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1).split()
            if GATE == 0:
                up, gate = gate, up
            gate = biased(gate, gate_bias, output, outputs)
        up = biased(up, bias, output, outputs)
        if kept_up is not None:
            kept_up.store([top, left], up.to(x.dtype))
        if kept_gate is not None:
            kept_gate.store([top, left], gate.to(x.dtype))  # type: ignore[attr-defined]  # only gated forms keep it
        if out is not None:
            out.store([top, left], (activate(up, ACTIVATION) * gate).to(x.dtype))


@planned
def best_tile(shape: tuple[int, int, int], gated: bool, fused: bool, device: torch.device) -> tuple[int, int] | None:
    """None where cuBLAS is faster, since it has more tiles to choose from. `fused` says that `out` is stored."""
    (tokens, outputs, depth), multiprocessors = shape, gpu(device).multiprocessors
    rows = outputs * (1 + gated)

    def cost(tile: tuple[int, int]) -> float:
        rounds = cdiv(cdiv(tokens, tile[0]) * cdiv(rows, tile[1]), multiprocessors)
        return rounds * multiprocessors * tile[0] * tile[1] * depth * TILES[tile][2]

    each = 1.05 * depth + TRIP_COST if gated and fused else depth
    tile = min(TILES, key=cost)
    # Below 128 tokens, cuBLAS takes as long as reading the weights does.
    return tile if cost(tile) < max(tokens, 128) * rows * each + (gated + fused) * LAUNCH_COST else None


@planned
def plan_many(
    shape: tuple[int, int, int], tile: tuple[int, int], activation: str, gate: int | None, device: torch.device
) -> Launch:
    (tokens, outputs, depth), (warps, stages, _) = shape, TILES[tile]
    if gate is None and tile == (128, 256):
        stages -= 1  # with no gate, a tile stores twice as much
    tiles = cdiv(tokens, tile[0]) * cdiv(outputs, tile[1] if gate is None else tile[1] // 2)
    return Launch(
        many_tokens_kernel, min(tiles, gpu(device).multiprocessors), tokens=tokens, outputs=outputs, depth=depth,
        ACTIVATION=activation, GATE=gate, num_warps=warps, num_stages=stages,
    )  # fmt: skip


def copy_engine_takes(x: Tensor, weight: Tensor, gate_weight: Tensor | None) -> bool:
    """It wants rows that start on 16-byte boundaries, the output's too, and strides below 2^40 bytes."""
    distance = 16 if gate_weight is None else abs(gate_weight.data_ptr() - weight.data_ptr())
    return (
        gpu(x.device).capability[0] == 9
        and x.itemsize == 2
        and weight.shape[0] % 8 == 0 < weight.shape[0]
        and all(m.stride(1) == 1 and m.stride(0) % 8 == m.data_ptr() % 16 == 0 < m.stride(0) for m in (x, weight))
        and strides_of(gate_weight) in (ABSENT, weight.stride())
        and distance % 16 == 0 < distance < 2**40
    )


def many_tokens(
    outs: tuple[Tensor | None, ...], x: Tensor, weight: Tensor, bias: Tensor | None, gate_weight: Tensor | None,
    gate_bias: Tensor | None, activation: str,
) -> bool:  # fmt: skip
    """Fill those of `outs`, which are h, up and gate, that are not None. Or do nothing, and return False."""
    (tokens, depth), outputs = x.shape, weight.shape[0]
    tile = best_tile((tokens, outputs, depth), gate_weight is not None, outs[0] is not None, x.device)
    if tile is None or not copy_engine_takes(x, weight, gate_weight):
        return False
    if gate_weight is None:
        first, matrices, distance, gate = weight, 1, weight.stride(0), None
    else:
        # Seen as one [2, outputs, depth] tensor, whose first stride is the distance between them, the two matrices
        # arrive as one tile. One product of double width then reads the tile of x once, not twice.
        distance = (gate_weight.data_ptr() - weight.data_ptr()) // weight.itemsize
        first, matrices, distance, gate = (weight, 2, distance, 1) if distance > 0 else (gate_weight, 2, -distance, 0)
    start = plan_many((tokens, outputs, depth), tile, activation, gate, x.device)
    height, width = tile[0], tile[1] // matrices
    weights = TensorDescriptor(
        first, [matrices, outputs, depth], [distance, weight.stride(0), 1], [matrices, width, 64]
    )
    tiles_of = TensorDescriptor.from_tensor
    stores = [out if out is None else tiles_of(out, [height, width]) for out in outs]
    start(*stores, tiles_of(x, [height, 64]), weights, bias, gate_bias)
    return True
