"""Attention: softmax(q kᵀ * scale) v. The keys come a block at a time, so no queries × keys tensor ever exists.

You will learn how a loop carries state from one iteration to the next: here, that of an online softmax.
"""

from dataclasses import dataclass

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

CUBE_ROWS = 128
LOWEST = torch.finfo(torch.float32).min

Index = int | pypto.SymbolicScalar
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
    all_heads: pypto.Tensor([pypto.DYNAMIC]),  # never read: unlike an int, its length can change with no compile
    mask: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    dim: int,
    group: int,  # query heads for each head of k and v
    scale: float,
    causal: bool,
    tiling: Tiling,
):
    """Each score goes from a cube core to a vector core in fp32, and back as a weight: 12 bytes in all, for fp16."""
    heads = all_heads.shape[0]  # of the whole batch
    queries, keys = length_of(q, heads, dim), length_of(k, heads // group, dim)
    pypto.experimental.set_operation_options(combine_axis=True)  # one value for each row is never spread to a tile
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(tiling.merge)

    for head in pypto.loop(heads):
        for row in pypto.loop(0, queries, tiling.queries):
            rows = pypto.min(queries - row, tiling.queries)
            diagonal = row + keys - queries  # under a causal mask, the last key that the block's first query sees
            seen = diagonal + rows if causal else keys

            # 1. Declare the state outside the loop that carries it.
            carried = new_state(tiling.queries, dim)
            for key in pypto.loop(0, seen, tiling.keys):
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
                    at = [0, pypto.max(tiling.keys + key - diagonal, 0)]
                    scores = scores + pypto.view(mask, scores.shape, at, valid_shape=[rows, columns])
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
                    pypto.assemble(from_fp32(mixed / total, out.dtype), corner(out, queries, dim, head, row), out)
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
    a: pypto.Tensor, b: pypto.Tensor, b_trans: bool = False, dtype: pypto.DataType = pypto.DT_FP32
) -> pypto.Tensor:
    """A matmul in the largest tiles that fit. Its loads take half of L1, so the next can arrive meanwhile."""
    rows = min(a.shape[0], CUBE_ROWS)
    columns = min(b.shape[0 if b_trans else 1], chip.L0_RESULT_BYTES // (4 * rows) // 16 * 16, 512)
    depths = cube_depths(rows, columns, a.shape[1], pypto.bytes_of(a.dtype), L1_KB // 2)
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    return pypto.matmul(a, b, dtype, b_trans=b_trans)


def set_row_tiles(rows: int, width: int, elements: int = 8192) -> None:
    """Vector tiles of whole rows, as few and as equal as can be. By default five of them fit the buffer in fp32."""
    most = min(elements // width, chip.REDUCE_TILE_ROWS)
    if rows > CUBE_ROWS:  # a cube tile is stored once more for each vector tile that lies across its edge
        most = 1 << (most.bit_length() - 1)
    pypto.set_vec_tile_shapes(ceil_div(rows, ceil_div(rows, most)), width)


@tunable
def choose_tiling(queries: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """The number of keys plays no part, so a cache can grow with no compile. Few queries often mean many keys."""
    block, keys = (16, 2048) if queries <= 16 else (128, 512) if queries <= 512 else (256, 1024)
    return Space(
        Tiling(queries=block, keys=keys, merge=8, reuse=8),
        vary={
            "keys": (128, 256, 512, 1024, 2048),
            "queries": (16, 64, 128, 256, 512),
            "merge": (2, 4, 8, 16),
            "reuse": (1, 2, 4, 8, 16),
        },
        fits=lambda t: t.queries % 16 == t.keys % 16 == 0 and t.keys <= 4096,
        small=Tiling(queries=16, keys=32, merge=2, reuse=2),
    )


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """[batch, seq, heads, dim] with a row for each token. It is copied unless it is contiguous."""
    if x.numel() > chip.MAX_ELEMENTS or x.shape[2] * x.shape[3] > chip.MATMUL_LAST_AXIS:
        raise UnsupportedError(
            f"attention: the chip takes up to {chip.MAX_ELEMENTS:,} elements, and {chip.MATMUL_LAST_AXIS:,} for each "
            f"token, got shape {list(x.shape)}. Split the batch or the heads."
        )
    return x.contiguous().flatten(2).flatten(0, 1)


def mask_for(q: torch.Tensor, causal: bool, tiling: Tiling) -> torch.Tensor:
    """0 up to a diagonal that starts at column `tiling.keys`, and -inf past it. Any block's mask is a slice of this."""
    if not causal:
        return q.new_empty(1, 1)  # never read
    shape = tiling.queries, tiling.queries + 2 * tiling.keys
    return q.new_full(shape, -torch.inf, dtype=torch.float32).triu_(tiling.keys + 1)


def launch(
    out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None
) -> None:
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    if not keys or (causal and queries > keys):  # the first queries see no key, and get 0
        seeing = out.new_empty(batch, keys, heads, dim)
        if keys:
            launch(seeing, q[:, -keys:], k, v, causal, scale)
        out.zero_()[:, queries - keys :] = seeing
        return
    tiling, scale = choose_tiling(queries, dim, q.dtype), float(dim**-0.5 if scale is None else scale)
    tensors = *map(as_matrix, (q, k, v, out)), q.new_empty(batch * heads), mask_for(q, causal, tiling)
    attention_kernel(*tensors, dim, heads // kv_heads, scale, bool(causal), tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
