"""The gated delta rule on a prompt. Read one_token.py first: it is the recurrence as it is written.

You will learn how a recurrence becomes matmuls. Each token adds `k changeᵀ` to the state, and its change depends on
those of the tokens before it. Within a chunk of tokens that is a triangular system, which is solved for all at once:

    changes = u - w S
    out = (q since_start) S + scores changes
    new S = S over_chunk + (k until_end)ᵀ changes

The three named factors are the decays over those stretches. Only S, the state at the chunk's start, has to wait.
"""

from dataclasses import dataclass

import pypto
import torch

import tilebook
from tilebook.tiles import (
    L1_KB,
    Space,
    ceil_div,
    cube_depths,
    from_fp32,
    in_flight,
    merge_tiles,
    round_up,
    to_fp32,
    tunable,
)

from .one_token import MOST_TOKENS, step

MATRIX = [pypto.DYNAMIC, pypto.STATIC]
Index = int | pypto.SymbolicScalar

FORGOTTEN = -200.0  # exp of this is 0 in fp32. Unlike -inf, it can be multiplied by a mask.
SCRATCH_ROWS = 2**17  # in one launch, with a row for each head of each token


@dataclass(frozen=True)
class Tiling:
    chunk: int  # tokens; a power of two
    columns: int  # of a vector tile, which is as tall as a chunk
    heads: int  # that are prepared in one iteration


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def chunks_kernel(
    q: pypto.Tensor(MATRIX),  # these six have a row for each token, with its heads side by side
    k: pypto.Tensor(MATRIX),
    v: pypto.Tensor(MATRIX),
    g: pypto.Tensor(MATRIX),
    beta: pypto.Tensor(MATRIX),
    out: pypto.Tensor(MATRIX),
    states: pypto.Tensor(MATRIX),  # two sets of all the heads' states, one below another. Chunks write each in turn.
    new_states: pypto.Tensor(MATRIX),  # the same memory, to write to
    masks: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    w: pypto.Tensor(MATRIX),  # these five are fp32 scratch, with each head's tokens in turn
    u: pypto.Tensor(MATRIX),
    scores: pypto.Tensor(MATRIX),
    faded_q: pypto.Tensor(MATRIX),
    faded_k: pypto.Tensor(MATRIX),
    over_chunk: pypto.Tensor(MATRIX),  # and this has a row for each chunk
    scale: float,
    tiling: Tiling,
):
    heads, k_dim, v_dim, chunk = g.shape[1], w.shape[1], u.shape[1], tiling.chunk
    group, all_heads = heads * k_dim // k.shape[1], states.shape[0] // (2 * k_dim)
    seq, chunks = w.shape[0] // all_heads, over_chunk.shape[0] // all_heads
    pypto.experimental.set_operation_options(combine_axis=False)
    pypto.set_vec_tile_shapes(chunk, tiling.columns)
    pypto.set_pass_options(cube_nbuffer_setting={-1: 1}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(1)

    # 1. All that needs no state. Every chunk of every head runs side by side.
    for first in pypto.loop(0, all_heads, tiling.heads, name="heads", idx_name="first"):
        for token in pypto.loop(0, seq, chunk, name="prepare", idx_name="prepared"):
            # A step of one head is hardly more work than handing out its task, so those of several heads merge.
            pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.heads})
            merge_tiles(tiling.heads)
            row, count = first // heads * seq + token, pypto.min(seq - token, chunk)
            for n in range(tiling.heads):
                head = first % heads + n
                queries = block(q, [row, head // group * k_dim], chunk, count, k_dim)
                keys = block(k, [row, head // group * k_dim], chunk, count, k_dim)
                values = block(v, [row, head * v_dim], chunk, count, v_dim)
                logs, rates = column(g, [row, head], chunk, count), column(beta, [row, head], chunk, count)
                parts = prepare(queries, keys, values, logs, rates, masks, count, scale, scope=1 + 2 * n)
                assemble_each(parts[:5], [(first + n) * seq + token, 0], [w, u, scores, faded_q, faded_k])
                pypto.assemble(parts[5], [(first + n) * chunks + token // chunk, 0], over_chunk)

    # 2. The chunks take turns, and their heads run side by side.
    for token in pypto.loop(0, seq, chunk, name="chunks", idx_name="token"):
        for head in pypto.loop(all_heads, name="advance", idx_name="head", submit_before_loop=True):
            row, own, count = head // heads * seq + token, head % heads, pypto.min(seq - token, chunk)
            at, turn = [head * seq + token, 0], token // chunk % 2
            old = block(states, [(turn * all_heads + head) * k_dim, 0], round_up(k_dim, 16), k_dim, v_dim)
            pypto.set_vec_tile_shapes(64, 128)

            changes = block(u, at, chunk, count, v_dim) - product(block(w, at, chunk, count, k_dim), old)
            result = product(block(faded_q, at, chunk, count, k_dim), old)
            result = result + product(pypto.view(scores, [chunk, chunk], at, valid_shape=[count, count]), changes)
            pypto.assemble(from_fp32(result, out.dtype), [row, own * v_dim], out)

            written = product(block(faded_k, at, chunk, count, k_dim), changes, a_trans=True)
            faded = view_again(old) * block(over_chunk, [head * chunks + token // chunk, 0], 1, 1, v_dim)
            other = [((1 - turn) * all_heads + head) * k_dim, 0]
            pypto.assemble(faded + written, other, new_states)  # tilebook: ignore[unwritten]


def prepare(
    q: pypto.Tensor, k: pypto.Tensor, v: pypto.Tensor, g: pypto.Tensor, beta: pypto.Tensor, masks: pypto.Tensor,
    count: Index, scale: float, scope: int,
) -> list[pypto.Tensor]:  # fmt: skip
    """w, u, the scores, q since_start, k until_end and over_chunk, for one chunk of one head."""
    kk, qk = view_again(product(k, k, b_trans=True)), view_again(product(q, k, b_trans=True))
    pypto.set_pass_options(sg_set_scope=scope)  # the squares of tokens by tokens make one task
    eye, below = to_fp32(mask(masks, 0, count)), to_fp32(mask(masks, 1, count))
    g, beta = pypto.maximum(to_fp32(g), FORGOTTEN), to_fp32(beta)  # EDIT: the gates.

    # Each decay sums just its own tokens' g. A difference of running sums would lose a mild g after a strong one.
    later = below * g  # [i, j] is g[i] if token i comes after token j
    since_start = pypto.exp(pypto.cumsum(g * 1.0, 0))  # a copy, as PyPTO 9.1's cumsum overwrites its operand
    until_end = pypto.exp(pypto.sum(eye * pypto.sum(later, 0, True), 1, True))  # `eye` turns the row into a column
    over_chunk = pypto.exp(pypto.sum(g, 0, True))
    between = pypto.exp(pypto.cumsum(later * 1.0, 0)) * below
    scores = qk * (between + eye) * scale
    doubled = kk * between * beta + eye * 2.0  # M + I, where M changes = beta (v - (k since_start) S)

    pypto.set_pass_options(sg_set_scope=scope + 1)  # and the tokens' rows make another
    k = to_fp32(view_again(k))
    faded_q, faded_k = to_fp32(view_again(q)) * (since_start * scale), k * until_end
    k, v = k * (since_start * beta), to_fp32(v) * beta
    over_chunk = pypto.expand_clone(over_chunk, [1, v.shape[1]], valid_shape=[1, v.valid_shape[1]])
    pypto.set_pass_options(sg_set_scope=-1)
    solver = inverse(doubled, masks, count)
    return [product(solver, k), product(solver, v), scores, faded_q, faded_k, over_chunk]


def inverse(z: pypto.Tensor, masks: pypto.Tensor, count: Index) -> pypto.Tensor:
    """Of the triangular matrix M, given M + I. It is Gauss-Jordan elimination, with a matmul for each doubling.

    Level n clears the lower left quarter of each diagonal block of size 2^(n+1). What is left of M lies outside those
    blocks, and the inverse so far lies inside them, so one matrix holds both. They share only the diagonal.
    """
    for level in range(masks.shape[0] // masks.shape[1] - 2):
        z = product(z * mask(masks, 2 + level, count), z)
    return z - mask(masks, 0, count)


def make_masks(chunk: int, device: torch.device) -> torch.Tensor:
    """One below another: the identity, ones below the diagonal, and for each level what turns z into its step."""
    index = torch.arange(chunk, dtype=torch.float32, device=device)
    eye, below = (index[:, None] == index).float(), (index[:, None] > index).float()
    sizes = index.new_full((chunk.bit_length(),), 2.0).cumprod(0) / 2
    blocks = (index / sizes[:, None]).floor()  # for each size of block, the one that each token is in
    inside = below * (blocks[:, :, None] == blocks[:, None])
    return torch.cat([eye, below, (eye / 2 - (inside[1:] - inside[:-1])).flatten(0, 1)])


def mask(masks: pypto.Tensor, index: int, count: Index) -> pypto.Tensor:
    chunk = masks.shape[1]
    return pypto.view(masks, [chunk, chunk], [index * chunk, 0], valid_shape=[count, count])


def block(matrix: pypto.Tensor, at: list[Index], rows: int, valid_rows: Index, width: int) -> pypto.Tensor:
    """The cube unit wants sizes in 16s, so the valid shape gives the real width."""
    return pypto.view(matrix, [rows, round_up(width, 16)], at, valid_shape=[valid_rows, width])


def column(matrix: pypto.Tensor, at: list[Index], rows: int, valid_rows: Index) -> pypto.Tensor:
    return pypto.view(matrix, [rows, 1], at, valid_shape=[valid_rows, 1])


def product(a: pypto.Tensor, b: pypto.Tensor, a_trans: bool = False, b_trans: bool = False) -> pypto.Tensor:
    rows, depth = a.shape[::-1] if a_trans else a.shape
    rows, columns = min(rows, 128), min(b.shape[0 if b_trans else 1], 128)
    depths = cube_depths(rows, columns, depth, pypto.bytes_of(a.dtype), L1_KB // 2)
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    return pypto.matmul(a, b, pypto.DT_FP32, a_trans=a_trans, b_trans=b_trans)


def assemble_each(tiles: list[pypto.Tensor], at: list[Index], matrices: list[pypto.Tensor]) -> None:
    for tile, matrix in zip(tiles, matrices, strict=True):
        pypto.assemble(tile, at, matrix)


def view_again(x: pypto.Tensor) -> pypto.Tensor:
    """Keeps vector work apart from a matmul. A view that both read loses its valid shape in the vector core's load, and
    a scope that reads a product itself pulls the matmul into its task."""
    return pypto.view(x, x.shape, [0, 0], valid_shape=x.valid_shape)


@tunable
def choose_tiling(seq: int, heads: int, k_dim: int, v_dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """A longer chunk means fewer turns, and more arithmetic for each token."""
    counts = [n for n in (1, 2, 3, 4) if heads % n == 0]
    return Space(
        Tiling(chunk=64, columns=128, heads=counts[-1]),
        vary={"chunk": (16, 32, 64, 128), "columns": (32, 64, 128), "heads": counts},
        fits=lambda t: t.chunk in (16, 32, 64, 128) and t.chunk * t.columns <= 8192 and heads % t.heads == 0,
        small=Tiling(chunk=16, columns=16, heads=counts[:2][-1]),
    )


def launch(
    out: torch.Tensor, new_state: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor,
    beta: torch.Tensor, state: torch.Tensor | None, scale: float | None,
) -> None:  # fmt: skip
    (batch, seq, heads, _), scale = v.shape, float(k.shape[3] ** -0.5 if scale is None else scale)
    state = torch.zeros_like(new_state) if state is None else state
    if 0 < seq <= MOST_TOKENS:
        return step(out, new_state, q, k, v, g, beta, state, scale)
    # The scratch grows with the tokens, so a long prompt takes several launches. Each piece is contiguous.
    tokens = max(SCRATCH_ROWS // heads // 128, 1) * 128
    sequences = max(tokens // max(seq, 1), 1)
    for first in range(0, batch, sequences):
        some = slice(first, first + sequences)
        carried = state[some]
        for token in range(0, seq, tokens):
            carried = run([x[some, token : token + tokens] for x in (q, k, v, g, beta, out)], carried, scale)
        new_state[some].copy_(carried)


def run(by_token: list[torch.Tensor], state: torch.Tensor, scale: float) -> torch.Tensor:
    """`by_token` is q, k, v, g, beta and out. Gives the new state."""
    q, (batch, heads, k_dim, v_dim) = by_token[0], state.shape
    seq = q.shape[1]
    tiling = choose_tiling(seq, heads, k_dim, v_dim, q.dtype)
    states = state.new_empty(2, *state.shape)
    states[0].copy_(state)
    scratch = [state.new_empty(batch * heads * seq, width) for width in (k_dim, v_dim, tiling.chunk, k_dim, k_dim)]
    scratch.append(state.new_empty(batch * heads * ceil_div(seq, tiling.chunk), v_dim))
    matrices, both = [x.contiguous().view(batch * seq, -1) for x in by_token], states.view(-1, v_dim)
    chunks_kernel(*matrices, both, both, make_masks(tiling.chunk, q.device), *scratch, scale, tiling)
    return states[ceil_div(seq, tiling.chunk) % 2]


if __name__ == "__main__":
    tilebook.main(__file__)
