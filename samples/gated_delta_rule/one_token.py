"""The gated delta rule for one token, or a few, as in decoding. The state is read once and written once."""

from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, ceil_div, chip, from_fp32, round_up, to_fp32, tunable

BOX = [pypto.DYNAMIC, pypto.STATIC, pypto.STATIC]
Index = int | pypto.SymbolicScalar

MOST_TOKENS = 4  # each number of them is a compile


@dataclass(frozen=True)
class TokenTiling:
    sequences: int  # in one task
    columns: int  # of a tile of the state. Columns never mix, so each tile is on its own.


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def token_kernel(
    q: pypto.Tensor(BOX),  # these six are [batch, tokens * heads, dim]
    k: pypto.Tensor(BOX),
    v: pypto.Tensor(BOX),
    g: pypto.Tensor(BOX),
    beta: pypto.Tensor(BOX),
    out: pypto.Tensor(BOX),
    state: pypto.Tensor(BOX),  # these two are [batch, heads * k dim, v dim]
    new_state: pypto.Tensor(BOX),
    scale: float,
    tiling: TokenTiling,
):
    """A product with one row would leave the cube unit idle, so the vector cores multiply and sum."""
    batch, k_dim, v_dim = v.shape[0], k.shape[2], v.shape[2]
    heads, group, size = state.shape[1] // k_dim, v.shape[1] // k.shape[1], tiling.sequences
    pypto.experimental.set_operation_options(combine_axis=False)

    for first in pypto.loop(0, batch, size, idx_name="first"):
        for head in pypto.loop(heads, idx_name="head"):
            pypto.set_pass_options(sg_set_scope=1)  # one task, so the state stays in the core's buffer
            count = pypto.min(batch - first, size)
            s = pypto.view(state, [size, k_dim, v_dim], [first, head * k_dim, 0], valid_shape=[count, k_dim, v_dim])
            for token in range(v.shape[1] // heads):
                at = token * heads + head
                pypto.set_vec_tile_shapes(size, round_up(k_dim, 16), 256)
                query = pypto.transpose(rows(q, first, at // group, size, count) * scale, 1, 2)
                key = pypto.transpose(rows(k, first, at // group, size, count), 1, 2)
                value = rows(v, first, at, size, count)
                # EDIT: the gates.
                decay = spread(pypto.exp(rows(g, first, at, size, count)), value)
                rate = spread(rows(beta, first, at, size, count), value)

                pypto.set_vec_tile_shapes(1, min(k_dim, 128), tiling.columns)
                s = s * decay
                change = (value - pypto.sum(s * key, 1, True)) * rate
                s = s + spread(change, s) * key
                pypto.assemble(from_fp32(pypto.sum(s * query, 1, True), out.dtype), [first, at, 0], out)
            pypto.assemble(s, [first, head * k_dim, 0], new_state)


def rows(x: pypto.Tensor, first: Index, at: Index, size: int, count: Index) -> pypto.Tensor:
    """One head of one token, for each sequence of the task, in fp32."""
    return to_fp32(pypto.view(x, [size, 1, x.shape[2]], [first, at, 0], valid_shape=[count, 1, x.shape[2]]))


def spread(x: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
    """The chip broadcasts along one axis at a time, so the first of two is done here."""
    return x if x.shape == like.shape else pypto.expand_clone(x, like.shape, valid_shape=like.valid_shape)


@tunable
def choose_token_tiling(
    batch: int, seq: int, heads: int, k_dim: int, v_dim: int, dtype: torch.dtype
) -> Space[TokenTiling]:
    """As many sequences in a task as still give each core one, up to four."""
    sequences = min(ceil_div(batch * heads, chip.current().vector_cores), batch, 4)
    return Space(
        TokenTiling(sequences=sequences, columns=64 if k_dim <= 128 and seq == 1 else 32),
        vary={"sequences": (1, 2, 3, 4), "columns": (16, 32, 64)},
        fits=lambda t: t.columns % 8 == 0 and t.columns <= 128,
        small=TokenTiling(sequences=2, columns=16),
    )


def step(
    out: torch.Tensor, new_state: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor,
    beta: torch.Tensor, state: torch.Tensor, scale: float,
) -> None:  # fmt: skip
    tensors = [x.contiguous().flatten(1, 2) for x in (q, k, v, g[..., None], beta[..., None], out, state, new_state)]
    most = chip.MAX_ELEMENTS // max(x[0].numel() for x in tensors)  # sequences in one launch: nearly always, all
    for piece in zip(*(x.split(most) for x in tensors), strict=True):
        token_kernel(*piece, scale, choose_token_tiling(len(piece[0]), q.shape[1], *state.shape[1:], q.dtype))
