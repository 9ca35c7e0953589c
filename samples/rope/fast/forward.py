"""Turns q and k in one launch, with no copy. Whole heads are loaded, and their halves are slices in the buffer."""

import pypto
import torch

from tilebook.tiles import from_fp32, round_up, to_fp32

from .. import rope as plain
from .interleaved import turn_neighbours
from .tiling import WIDEST_HEAD, Form, RopeTiling, as_launches

MATRIX = [pypto.DYNAMIC, pypto.STATIC]  # a row for each token, with its heads side by side


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def q_and_k_kernel(
    q: pypto.Tensor(MATRIX),
    k: pypto.Tensor(MATRIX),
    q_out: pypto.Tensor(MATRIX),
    k_out: pypto.Tensor(MATRIX),
    q_rest: pypto.Tensor(MATRIX),  # the same two again. If two loops wrote one parameter, PyPTO 9.1 would make
    k_rest: pypto.Tensor(MATRIX),  # each block wait for the one before it.
    cos: pypto.Tensor(MATRIX),
    sin: pypto.Tensor(MATRIX),
    form: Form,
    tiling: RopeTiling,
):
    """Each element is read once and written once. Every sequence reads the tables from their first row."""
    pypto.set_vec_tile_shapes(tiling.tokens, round_up(tiling.tile_heads * form.dim, 16))
    pypto.experimental.set_operation_options(combine_axis=False)
    positions = cos.shape[0]
    sequences, blocks, tail = q.shape[0] // positions, positions // tiling.tokens, positions % tiling.tokens
    grouped = sequences * blocks // tiling.unroll * tiling.unroll
    left_over = sequences * blocks - grouped

    whole = [(q, form.q_start, q_out), (k, form.k_start, k_out)]
    for first in pypto.loop(0, grouped, tiling.unroll, name="whole", idx_name="first"):
        for step in range(tiling.unroll):
            token = (first + step) // blocks * positions + (first + step) % blocks * tiling.tokens
            turn_block(whole, cos, sin, token, tiling.tokens, form, tiling)

    rest = [(q, form.q_start, q_rest), (k, form.k_start, k_rest)]
    for index in pypto.loop(left_over + sequences * pypto.min(tail, 1), name="rest", idx_name="index"):
        is_tail, block = pypto.min(pypto.max(index + 1 - left_over, 0), 1), grouped + index  # the left-over come first
        of_block = block // pypto.max(blocks, 1) * positions + block % pypto.max(blocks, 1) * tiling.tokens
        token = of_block + is_tail * ((index + 1 - left_over) * positions - tail - of_block)
        turn_block(rest, cos, sin, token, tiling.tokens + is_tail * (tail - tiling.tokens), form, tiling)


def turn_heads(tile: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor, form: Form, whole: bool) -> list[pypto.Tensor]:
    """The result's columns, in parts. Each slice is a view into the core's buffer, and costs nothing."""
    pairs, parts = cos.shape[1], []
    for head in range(0, tile.shape[1], form.dim):  # a Python loop, unrolled at compile time
        if form.interleaved:
            parts.append(turn_neighbours(tile[:, head : head + 2 * pairs], cos, sin, whole))
        else:
            a, b = tile[:, head : head + pairs], tile[:, head + pairs : head + 2 * pairs]
            parts += [a * cos - b * sin, b * cos + a * sin]  # EDIT: the formula.
        if 2 * pairs < form.dim:
            parts.append(tile[:, head + 2 * pairs : head + form.dim] * 1.0)  # a bare view would go through memory
    # Memory takes long rows much faster than half heads. But concat would forget the valid shape of a tail.
    return [pypto.concat(parts, -1)] if whole and len(parts) > 1 else parts


def turn_block(
    tensors: list,
    cos: pypto.Tensor,
    sin: pypto.Tensor,
    token: pypto.SymbolicScalar,
    valid: int | pypto.SymbolicScalar,  # how many of its tokens are real: a plain int if all are
    form: Form,
    tiling: RopeTiling,
) -> None:
    pypto.set_pass_options(sg_set_scope=1)  # all the heads share one load of the angles, so they make one task
    (positions, pairs), step = cos.shape, tiling.tile_heads * form.dim
    cos = to_fp32(pypto.view(cos, [tiling.tokens, pairs], [token % positions, 0], valid_shape=[valid, pairs]))
    sin = to_fp32(pypto.view(sin, [tiling.tokens, pairs], [token % positions, 0], valid_shape=[valid, pairs]))
    for x, start, out in tensors:
        for column in range(0, out.shape[1], step):
            width = min(step, out.shape[1] - column)
            tile = to_fp32(pypto.view(x, [tiling.tokens, width], [token, start + column], valid_shape=[valid, width]))
            for part in turn_heads(tile, cos, sin, form, whole=isinstance(valid, int)):
                pypto.assemble(from_fp32(part, out.dtype), [token, column], out)
                column += part.shape[1]


def launch(
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> None:
    if cos.numel() == 0 or q.shape[3] > WIDEST_HEAD:
        return plain.launch(q_out, k_out, q, k, cos, sin, interleaved)
    for matrices, form, tiling in as_launches(q, k, q_out, k_out, cos, sin, interleaved):
        q_and_k_kernel(*matrices[:4], *matrices[2:], form, tiling)
