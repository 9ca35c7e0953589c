"""Attention: softmax(q kᵀ * scale) v. The keys come a block at a time, so no queries × keys tensor ever exists.

You will learn how a loop carries state from one iteration to the next: here, that of an online softmax.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import (
    L1_KB,
    Space,
    UnsupportedError,
    ceil_div,
    chip,
    cube_depths,
    from_fp32,
    in_flight,
    merge_tiles,
    round_up,
    tunable,
    wait_for,
)

from .masks import Index, band, masked, window_for

CUBE_ROWS = 128
LOWEST = torch.finfo(torch.float32).min

# For each query, over some of the keys: the top score, the total of exp(score - top), and the values mixed by those.
State = list[pypto.Tensor]


@dataclass(frozen=True)
class Tiling:
    queries: int  # in a block
    keys: int
    merge: int  # vector tiles in one task
    reuse: int  # cube tiles in one task, which loads an operand that they share once


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def attention_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a row for each token, with its heads side by side
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    log_total: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # for the backward: a column, each head's queries in turn
    all_heads: pypto.Tensor([pypto.DYNAMIC]),  # never read: unlike an int, its length can change with no compile
    mask: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    dim: int,
    group: int,  # query heads for each head of k and v
    scale: float,
    causal: bool,
    window: int,  # 0 for none
    tiling: Tiling,
):
    """Each score goes from a cube core to a vector core in fp32, and back as a weight: 12 bytes in all, for fp16."""
    heads = all_heads.shape[0]  # of the whole batch
    queries, keys = length_of(q, heads, dim), length_of(k, heads // group, dim)
    pypto.experimental.set_operation_options(combine_axis=True)  # one value for each row is never spread to a tile
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(tiling.merge)

    for head in pypto.loop(heads):
        for row in pypto.loop(pypto.max(queries - keys, 0) if causal else 0, queries, tiling.queries):
            rows = pypto.min(queries - row, tiling.queries)
            diagonal = row + keys - queries  # under a causal mask, the last key that the block's first query sees
            first = pypto.max(diagonal - window + 1, 0) if window else 0
            seen = diagonal + rows if causal else keys

            # 1. Declare the state outside the loop that carries it.
            carried = new_state(tiling.queries, dim)
            for key in pypto.loop(first, seen, tiling.keys):
                columns = pypto.min(seen - key, tiling.keys)
                q_block = view_head(q, queries, dim, head, row, tiling.queries, rows)
                k_block = view_head(k, keys, dim, head // group, key, tiling.keys, columns)
                v_block = view_head(v, keys, dim, head // group, key, tiling.keys, columns)

                # 2. Make the state of this block alone. That waits for no other iteration.
                scores = scores_of(q_block, k_block)
                set_row_tiles(tiling.queries, tiling.keys)
                pypto.set_pass_options(sg_set_scope=1)  # these make one task, which holds nothing else
                scores = scores * scale  # EDIT: the scores.
                if causal:
                    scores = masked(scores, mask, key - diagonal, window)
                top = pypto.maximum(pypto.amax(scores, -1, True), LOWEST)  # all may be -inf, and -inf - -inf is NaN
                weights = pypto.exp(scores - top)
                total = pypto.sum(weights, -1, True)
                top, weights = wait_for(total, top), from_fp32(weights, v.dtype)
                pypto.set_pass_options(sg_set_scope=-1)
                state = [top, total, product(weights, v_block)]

                # 3. Join it to that of the earlier blocks. The body is compiled once for each way through its ifs.
                set_row_tiles(tiling.queries, v_block.shape[1])
                if not pypto.cond(pypto.is_loop_begin(key)):
                    state = join(state, read_state(carried, 0, state[2]))

                # 4. Finish, or hand it on. Only what is assigned with [:] reaches the next iteration.
                top, total, mixed = state
                if pypto.is_loop_end(key):
                    at, kept_at = corner(out, queries, dim, head, row), [head * queries + row, 0]
                    pypto.assemble(from_fp32(mixed / total, out.dtype), at, out)  # tilebook: ignore[unwritten]
                    pypto.assemble(top + pypto.log(total), kept_at, log_total)  # tilebook: ignore[unwritten]
                else:
                    carried[0][:], carried[1][:], carried[2][:] = top, total, mixed


def new_state(rows: int, dim: int) -> State:
    return [pypto.tensor([rows, columns], pypto.DT_FP32) for columns in (1, 1, round_up(dim, 16))]


def read_state(carried: State, row: int, like: pypto.Tensor) -> State:
    """The rows from `row` on that go with the mixed values `like`. What a loop carries has lost its valid shape."""
    rows, valid_rows = like.shape[0], like.valid_shape[0]
    top, total = [pypto.view(x, [rows, 1], [row, 0], valid_shape=[valid_rows, 1]) for x in carried[:2]]
    return [top, total, pypto.view(carried[2], like.shape, [row, 0], valid_shape=like.valid_shape)]


def join(new: State, old: State) -> State:
    """The online softmax: both states are rescaled to the higher top, and added."""
    top = pypto.maximum(new[0], old[0])
    new_share, old_share = pypto.exp(new[0] - top), pypto.exp(old[0] - top)
    return [top, new[1] * new_share + old[1] * old_share, new[2] * new_share + old[2] * old_share]


def length_of(matrix: pypto.Tensor, heads: Index, dim: int) -> Index:
    """The rows that each head has."""
    return matrix.shape[0] * (matrix.shape[1] // dim) // heads


def corner(matrix: pypto.Tensor, length: Index, dim: int, head: Index, row: Index) -> list[Index]:
    """Where a head's row starts. After the heads that lie side by side comes the next sequence, `length` rows down."""
    across = matrix.shape[1] // dim
    return [head // across * length + row, head % across * dim]


def view_head(
    matrix: pypto.Tensor, length: Index, dim: int, head: Index, row: Index, rows: int, valid_rows: Index
) -> pypto.Tensor:
    """A block of one head. The cube unit wants sizes in 16s, so the valid shape gives the real width too."""
    at = corner(matrix, length, dim, head, row)
    return pypto.view(matrix, [rows, round_up(dim, 16)], at, valid_shape=[valid_rows, dim])


def scores_of(q: pypto.Tensor, k: pypto.Tensor) -> pypto.Tensor:
    """q @ k.T behind a view. Without one, a scope that reads the scores pulls the matmul into its vector task."""
    scores = product(q, k, b_trans=True)
    rows, columns = scores.valid_shape  # past the last query there may be neither, but amax wants a column
    return pypto.view(scores, scores.shape, [0, 0], valid_shape=[rows, pypto.max(columns, 1)])


def product(
    a: pypto.Tensor,
    b: pypto.Tensor,
    a_trans: bool = False,
    b_trans: bool = False,
    dtype: pypto.DataType = pypto.DT_FP32,
) -> pypto.Tensor:
    """A matmul in the largest tiles that fit. Its loads take half of L1, so the next can arrive meanwhile."""
    height, depth = a.shape[::-1] if a_trans else a.shape
    rows = min(round_up(height, 16), CUBE_ROWS)
    columns = min(b.shape[0 if b_trans else 1], chip.L0_RESULT_BYTES // (4 * rows) // 16 * 16, 512)
    depths = cube_depths(rows, columns, depth, pypto.bytes_of(a.dtype), L1_KB // 2)
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    return pypto.matmul(a, b, dtype, a_trans=a_trans, b_trans=b_trans)


def set_row_tiles(rows: int, width: int, elements: int = 8192) -> None:
    """Vector tiles of whole rows, as few and as equal as can be. By default five of them fit the buffer in fp32."""
    most = min(elements // width, chip.REDUCE_TILE_ROWS)
    if rows > CUBE_ROWS:  # a cube tile is stored once more for each vector tile that lies across its edge
        most = 1 << (most.bit_length() - 1)
    pypto.set_vec_tile_shapes(ceil_div(rows, ceil_div(rows, most)), width)


@tunable
def choose_tiling(queries: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """The number of keys plays no part, so a cache can grow with no compile. Few queries often mean many keys."""
    block = 16 if queries <= 16 else 128 if queries <= 128 else 256
    keys = 2048 if queries <= 16 else 512 if queries <= 512 else 1024
    return Space(
        Tiling(queries=block, keys=keys, merge=16 if 128 < queries <= 512 else 8, reuse=8),
        vary={
            "keys": (128, 256, 512, 1024, 2048),
            "queries": (16, 64, 128, 256, 512),
            "merge": (2, 4, 8, 16),
            "reuse": (1, 2, 4, 8, 16),
        },
        fits=lambda t: t.queries % 16 == t.keys % 16 == 0 and t.keys <= 4096,
        small=Tiling(queries=16, keys=32, merge=2, reuse=2),
    )


@tunable
def choose_window_tiling(queries: int, window: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """The keys that a block of queries sees are cut into equal blocks, as few as can be."""
    block = 16 if queries <= 16 else 256 if queries > 128 and window > 64 else 128
    seen = window + block - 1
    keys = round_up(ceil_div(seen, ceil_div(seen, 1024)), 128)
    return replace(choose_tiling.space(queries, dim, dtype), rule=Tiling(queries=block, keys=keys, merge=16, reuse=8))


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """[batch, seq, heads, dim] with a row for each token. It is copied unless it is contiguous."""
    if x.numel() > chip.MAX_ELEMENTS or x.shape[2] * x.shape[3] > chip.MATMUL_LAST_AXIS:
        raise UnsupportedError(
            f"attention: the chip takes up to {chip.MAX_ELEMENTS:,} elements, and {chip.MATMUL_LAST_AXIS:,} for each "
            f"token, got shape {list(x.shape)}. Split the batch or the heads."
        )
    return x.contiguous().flatten(2).flatten(0, 1)


def attend(
    out: torch.Tensor,
    log_total: torch.Tensor | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    read: Callable[[torch.Tensor], torch.Tensor] = as_matrix,
) -> None:
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    if log_total is None:
        log_total = q.new_empty(batch, heads, queries, dtype=torch.float32)
    if not keys or (causal and queries > keys):  # the kernel passes over the queries that see no key
        out.zero_()
        log_total.zero_()
    if keys:
        window, scale = window_for(window, keys), float(dim**-0.5 if scale is None else scale)
        tiling = choose_window_tiling(queries, window, dim, q.dtype) if window else choose_tiling(queries, dim, q.dtype)
        mask = band(q, causal, window, tiling.queries, tiling.keys)
        tensors = *map(read, (q, k, v, out)), log_total.view(-1, 1), q.new_empty(batch * heads), mask
        attention_kernel(*tensors, dim, heads // kv_heads, scale, bool(causal), window, tiling)


def launch(out: torch.Tensor, *arguments: Any) -> None:
    attend(out, None, *arguments)


def launch_keeping(out: torch.Tensor, kept_out: torch.Tensor, log_total: torch.Tensor, *arguments: Any) -> None:
    """Runs in place of `launch` when a gradient will be needed. The caller may change `out`, so a copy is kept."""
    attend(out, log_total, *arguments)
    kept_out.copy_(out)


if __name__ == "__main__":
    tilebook.main(__file__)
