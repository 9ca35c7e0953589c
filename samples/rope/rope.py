"""Rotary position embedding: each pair (a, b) of a head's columns becomes (a cos - b sin, b cos + a sin).

You will learn that a view can start anywhere in a row: one view takes the first half of every head, and one the second.
"""

import dataclasses

import pypto
import torch

import tilebook
from tilebook.tiles import Space, chip, from_fp32, round_up, split_rows, to_fp32, tunable

HEADS = [pypto.DYNAMIC, pypto.STATIC, pypto.STATIC]  # tokens, heads, and the columns of a head


@dataclasses.dataclass(frozen=True)
class Tile:
    tokens: int
    heads: int
    pairs: int


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rope_kernel(
    x: pypto.Tensor(HEADS),
    cos: pypto.Tensor(HEADS),  # [tokens, 1, pairs]: a token's heads all turn by the same angles
    sin: pypto.Tensor(HEADS),
    out: pypto.Tensor(HEADS),
    tile: Tile,
):
    """Each element is read once and written once."""
    (tokens, heads, dim), pairs = x.shape, cos.shape[2]
    pypto.set_vec_tile_shapes(tile.tokens, tile.heads, tile.pairs)
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    for token in pypto.loop(0, tokens, tile.tokens):
        valid = pypto.min(tokens - token, tile.tokens)
        c = to_fp32(pypto.view(cos, [tile.tokens, 1, pairs], [token, 0, 0], valid_shape=[valid, 1, pairs]))
        s = to_fp32(pypto.view(sin, [tile.tokens, 1, pairs], [token, 0, 0], valid_shape=[valid, 1, pairs]))

        # Two views of one shape, which differ only in the column where they start. The loads skip the other columns,
        # so the two members of a pair arrive at the same place in their tiles, and the rest is elementwise.
        half, real = [tile.tokens, heads, pairs], [valid, heads, pairs]
        a = to_fp32(pypto.view(x, half, [token, 0, 0], valid_shape=real))
        b = to_fp32(pypto.view(x, half, [token, 0, pairs], valid_shape=real))

        first, second = a * c - b * s, b * c + a * s  # EDIT: the formula.

        # Assemble takes offsets too, so nothing has to join the halves.
        pypto.assemble(from_fp32(first, out.dtype), [token, 0, 0], out)
        pypto.assemble(from_fp32(second, out.dtype), [token, 0, pairs], out)

        if dim > 2 * pairs:  # a third view passes on the columns that have no angle
            rest, at = dim - 2 * pairs, [token, 0, 2 * pairs]
            others = to_fp32(pypto.view(x, [tile.tokens, heads, rest], at, valid_shape=[valid, heads, rest]))
            pypto.assemble(from_fp32(others, out.dtype), at, out)


@tunable
def choose_tile(tokens: int, heads: int, dim: int, dtype: torch.dtype) -> Space[Tile]:
    """Fill the buffer from the last axis to the first. The token count has no say, so it never costs a compile."""
    # EDIT: the bytes that are live for each pair: a, b, cos, sin and two products in fp32, and two in transit.
    room = chip.UB_SAFE_BYTES // (6 * 4 + 2 * dtype.itemsize) // 16 * 16
    pairs = min(round_up(dim // 2, 16), room)
    heads = min(heads, room // pairs)
    return Space(
        rule=Tile(tokens=room // pairs // heads, heads=heads, pairs=pairs),
        vary={"tokens": (3, 6, 12, 24)},
        fits=lambda tile: tile.tokens * tile.heads * tile.pairs <= room and tile.pairs % 16 == 0,
    )


def turn(out: torch.Tensor, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> None:
    (batch, seq, heads, dim), pairs = x.shape, cos.shape[-1]
    if x.numel() == 0 or pairs == 0:
        out.copy_(x)
    elif interleaved:  # a view cannot take every second column, so PyTorch moves the pairs into halves, and back
        order = torch.arange(dim, device=x.device)
        order[: 2 * pairs] = order[: 2 * pairs].view(pairs, 2).t().flatten().clone()
        halves = x.new_empty(x.shape)
        turn(halves, x[..., order], cos, sin, False)
        out[..., order] = halves
    else:
        tables = (table.expand(batch, seq, pairs) for table in (cos, sin))  # a row for each token
        for part in split_rows(*(each.contiguous().view(batch * seq, -1) for each in (x, *tables, out))):
            x_part, out_part = part[0].view(-1, heads, dim), part[3].view(-1, heads, dim)
            tile = choose_tile(len(x_part), heads, dim, x.dtype)
            rope_kernel(x_part, part[1][:, None], part[2][:, None], out_part, tile)


def launch(
    q_out: torch.Tensor, k_out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor,
    interleaved: bool,
) -> None:  # fmt: skip
    turn(q_out, q, cos, sin, interleaved)
    turn(k_out, k, cos, sin, interleaved)


if __name__ == "__main__":
    tilebook.main(__file__)
