"""Rotary position embedding: each pair (a, b) of a head's columns becomes (a cos - b sin, b cos + a sin)."""

import pypto
import torch

import tilebook
from tilebook.tiles import chip, from_fp32, round_up, split_rows, to_fp32

from .rope_interleaved import turn_neighbours
from .rope_tiling import Form, RopeTiling, choose_tiling

MATRIX = [pypto.DYNAMIC, pypto.STATIC]  # a row for each token, with its heads side by side


def turn_heads(tile: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor, form: Form, whole: bool) -> list[pypto.Tensor]:
    """The result's columns, in parts. Each slice is a view into the core's buffer, and costs nothing."""
    pairs, parts = cos.shape[1], []
    for head in range(0, tile.shape[1], form.dim):
        if form.interleaved:
            parts.append(turn_neighbours(tile[:, head : head + 2 * pairs], cos, sin, whole))
        else:
            a, b = tile[:, head : head + pairs], tile[:, head + pairs : head + 2 * pairs]
            parts += [a * cos - b * sin, b * cos + a * sin]  # EDIT: the formula.
        if 2 * pairs < form.dim:
            parts.append(tile[:, head + 2 * pairs : head + form.dim] * 1.0)  # a bare view would go through memory
    return parts


def turn_block(
    tensors: list,
    cos: pypto.Tensor,
    sin: pypto.Tensor,
    token: pypto.SymbolicScalar,
    form: Form,
    tiling: RopeTiling,
    whole: bool,
) -> None:
    """Each element is read once and written once, and all the heads share one load of the angles."""
    pypto.set_pass_options(sg_set_scope=1)  # the tiles that share them make one task
    (positions, pairs), step = cos.shape, tiling.tile_heads * form.dim
    position = token % positions
    valid = tiling.tokens if whole else positions - position
    cos = to_fp32(pypto.view(cos, [tiling.tokens, pairs], [position, 0], valid_shape=[valid, pairs]))
    sin = to_fp32(pypto.view(sin, [tiling.tokens, pairs], [position, 0], valid_shape=[valid, pairs]))
    sin = sin * -1.0 if form.backward else sin
    for x, out in tensors:
        for column in range(0, x.shape[1], step):  # Python loops, unrolled at compile time
            width = min(step, x.shape[1] - column)
            tile = to_fp32(pypto.view(x, [tiling.tokens, width], [token, column], valid_shape=[valid, width]))
            parts = turn_heads(tile, cos, sin, form, whole)
            # Memory takes long rows much faster than half heads. But concat forgets the valid shape of a tail.
            if whole and len(parts) > 1:
                parts = [pypto.concat(parts, -1)]
            for part in parts:
                pypto.assemble(from_fp32(part, out.dtype), [token, column], out)
                column += part.shape[1]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rope_kernel(
    q: pypto.Tensor(MATRIX),
    k: pypto.Tensor(MATRIX),
    cos: pypto.Tensor(MATRIX),
    sin: pypto.Tensor(MATRIX),
    q_out: pypto.Tensor(MATRIX),
    k_out: pypto.Tensor(MATRIX),
    count: int,
    form: Form,
    tiling: RopeTiling,
):
    pypto.set_vec_tile_shapes(tiling.tokens, round_up(tiling.tile_heads * form.dim, 16))
    tensors, positions = [(q, q_out), (k, k_out)][:count], cos.shape[0]
    sequences, blocks = q.shape[0] // positions, positions // tiling.tokens  # whole blocks in each sequence

    for block in pypto.loop(sequences * blocks, name="whole", idx_name="block", unroll_list=[tiling.unroll]):
        token = block // blocks * positions + block % blocks * tiling.tokens
        turn_block(tensors, cos, sin, token, form, tiling, whole=True)
    for tail in pypto.loop(sequences * pypto.min(positions % tiling.tokens, 1), name="tails", idx_name="tail"):
        turn_block(tensors, cos, sin, tail * positions + blocks * tiling.tokens, form, tiling, whole=False)


def rotate(tensors: list[tuple[torch.Tensor, torch.Tensor]], cos: torch.Tensor, sin: torch.Tensor, form: Form) -> None:
    """`tensors` has an input and its output for q, for k, or for both: then they share one launch."""
    if cos.numel() == 0:
        for x, out in tensors:
            out.copy_(x)
        return
    tables = [table.contiguous().flatten(0, -2) for table in (cos, sin)]
    matrices = [x.contiguous().flatten(2).flatten(0, 1) for x in (*tensors[0], *tensors[-1])]
    # What may be too large for one launch goes a sequence at a time, and split_rows cuts those further.
    is_huge = max(map(torch.numel, matrices)) > chip.MAX_ELEMENTS // 2
    for part in zip(*[x.split(len(tables[0] if is_huge else x)) for x in matrices], strict=True):
        for q, q_out, k, k_out, cos, sin in split_rows(*part, *tables):
            tiling = choose_tiling(len(q) // len(cos), len(cos), form.dim, form.interleaved, q.dtype)
            rope_kernel(q, k, cos, sin, q_out, k_out, len(tensors), form, tiling)


def launch(
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> None:
    tensors = [(x, out) for x, out in ((q, q_out), (k, k_out)) if x.numel()]
    rotate(tensors, cos, sin, Form(q.shape[-1], bool(interleaved)))


if __name__ == "__main__":
    tilebook.main(__file__)
