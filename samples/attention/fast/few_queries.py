"""Decoding: a token or a few for each sequence, against a cache.

The queries of all the heads that share a head of k become the rows of one matmul, so each key is read once. That can
still be a single row. So an iteration takes several heads of k, and stacks their scores for one softmax. Each keeps
matmuls of its own, so that an infinity in one head cannot reach another.
"""

from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, from_fp32, in_flight, merge_tiles, round_up, tunable

from ..attention import (
    CUBE_ROWS,
    LOWEST,
    Index,
    join,
    length_of,
    new_state,
    product,
    read_state,
    set_row_tiles,
    view_head,
)
from ..masks import band, masked

MOST_QUERIES = 8  # each number of them is a compile


@dataclass(frozen=True)
class StackTiling:
    heads: int  # of k and v, in a block
    keys: int
    merge: int  # matmuls in one task


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def few_queries_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a row for each query of each head of each sequence
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    mask: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    queries: int,
    group: int,
    scale: float,
    causal: bool,
    window: int,
    tiling: StackTiling,
):
    dim, rows = q.shape[1], group * queries
    kv_heads = q.shape[0] // rows  # of the whole batch
    keys = length_of(k, kv_heads, dim)
    diagonal = keys - queries
    pypto.experimental.set_operation_options(combine_axis=True)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1}, cube_nbuffer_setting={-1: tiling.merge})
    merge_tiles(4)

    for head in pypto.loop(0, kv_heads, tiling.heads):
        carried = new_state(tiling.heads * rows, dim)
        for key in pypto.loop(pypto.max(diagonal - window + 1, 0) if window else 0, keys, tiling.keys):
            columns = pypto.min(keys - key, tiling.keys)
            k_blocks = view_heads(k, keys, dim, head, key, columns, tiling)
            v_blocks = view_heads(v, keys, dim, head, key, columns, tiling)
            scores = each_times_its_own(q, head * rows, rows, k_blocks, True)
            set_row_tiles(tiling.heads * rows, tiling.keys)
            pypto.set_pass_options(sg_set_scope=1)
            scores = scores * scale  # EDIT: the scores.
            if causal:
                scores = masked(scores, mask, key - diagonal, window)
            top = pypto.maximum(pypto.amax(scores, -1, True), LOWEST)
            weights = pypto.exp(scores - top)
            total, weights = pypto.sum(weights, -1, True), from_fp32(weights, v.dtype)
            pypto.set_pass_options(sg_set_scope=-1)
            state = [top, total, each_times_its_own(weights, 0, rows, v_blocks, False)]

            set_row_tiles(tiling.heads * rows, round_up(dim, 16))
            if not pypto.cond(pypto.is_loop_begin(key)):
                state = join(state, read_state(carried, 0, state[2]))
            if pypto.is_loop_end(key):
                pypto.assemble(from_fp32(state[2] / state[1], out.dtype), [head * rows, 0], out)
            else:
                carried[0][:], carried[1][:], carried[2][:] = state


def view_heads(
    matrix: pypto.Tensor, keys: Index, dim: int, first: Index, key: Index, columns: Index, tiling: StackTiling
) -> list[pypto.Tensor]:
    return [view_head(matrix, keys, dim, first + n, key, tiling.keys, columns) for n in range(tiling.heads)]


def each_times_its_own(
    stack: pypto.Tensor, first: Index, rows: int, blocks: list[pypto.Tensor], b_trans: bool
) -> pypto.Tensor:
    """From row `first` on, each head has `rows` rows of `stack`. Their products with its block are stacked again."""
    inner, outer = (1, 0) if b_trans else (0, 1)
    shape, valid = blocks[0].shape, blocks[0].valid_shape
    products = pypto.tensor([len(blocks) * rows, shape[outer]], pypto.DT_FP32)
    set_row_tiles(rows, shape[outer])
    for n, block in enumerate(blocks):
        own = pypto.view(stack, [rows, shape[inner]], [first + n * rows, 0], valid_shape=[rows, valid[inner]])
        pypto.assemble(product(own, block, b_trans=b_trans), [n * rows, 0], products)
    return pypto.view(products, products.shape, [0, 0], valid_shape=[products.shape[0], valid[outer]])


@tunable(dynamic=0)
def choose_stack_tiling(kv_heads: int, rows: int, dim: int, dtype: torch.dtype) -> Space[StackTiling]:
    """Neither the batch nor the number of keys plays a part, so they never cause a compile."""

    def fits(t: StackTiling) -> bool:
        return kv_heads % t.heads == t.keys % 16 == 0 and t.heads * rows <= CUBE_ROWS and t.keys <= 4096

    stacks = [heads for heads in range(1, 9) if fits(StackTiling(heads=heads, keys=16, merge=1))]
    return Space(
        StackTiling(heads=stacks[-1], keys=512, merge=4),
        vary={"heads": stacks, "keys": (128, 256, 512, 1024, 2048), "merge": (1, 2, 4, 8)},
        fits=fits,
        small=StackTiling(heads=stacks[:2][-1], keys=32, merge=2),
    )


def attend_to_cache(
    out: torch.Tensor,
    q: torch.Tensor,
    cache: list[torch.Tensor],
    kv_heads: int,
    causal: bool,
    scale: float,
    window: int,
) -> None:
    """`cache` is k and v as matrices. Several queries are put in the order of their heads, by a small copy each way."""
    _, queries, heads, dim = q.shape
    group, causal = heads // kv_heads, causal and queries > 1
    tiling = choose_stack_tiling(kv_heads, group * queries, dim, q.dtype)
    mask = band(q, causal, window, tiling.heads * group * queries, tiling.keys)
    mask = mask[:queries].repeat(tiling.heads * group, 1) if causal else mask
    q, out = q.transpose(1, 2).contiguous(), out.transpose(1, 2)
    result = out if out.is_contiguous() else torch.empty_like(q)
    few_queries_kernel(
        q.view(-1, dim), *cache, result.view(-1, dim), mask, queries, group, scale, causal, window, tiling
    )
    if result is not out:
        out.copy_(result)
