"""Attention's gradients. The weights are made again, a block at a time, so no queries × keys tensor exists here either.

With weights = exp(scores - log_total) and delta = sum(grad_out * out) for each query:

    grad_scores = weights * (grad_out vᵀ - delta)
    grad_q = scale * grad_scores k        grad_k = scale * grad_scoresᵀ q        grad_v = weightsᵀ grad_out

grad_k and grad_v are sums over queries, which the inner loop carries. grad_q is a sum over keys. With no atomic add,
the blocks of keys take turns to add to it, which also gives the same bits on every run.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, from_fp32, in_flight, merge_tiles, round_up, to_fp32, tunable

from .attention import Index, as_matrix, corner, length_of, product, scores_of, set_row_tiles, view_head
from .masks import band, masked, window_for

DELTA_ROWS = 512


@dataclass(frozen=True)
class BackwardTiling:
    queries: int  # in a block
    keys: int
    merge: int  # vector tiles in one task
    reuse: int  # cube tiles in one task


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def backward_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad_out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    log_total: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a column, with each head's queries in turn
    delta: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # scratch of that shape
    grad_q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # in fp32, and 0 at first
    new_grad_q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # the same memory, to write to
    grad_k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad_v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_heads: pypto.Tensor([pypto.DYNAMIC]),
    mask: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    dim: int,
    group: int,
    scale: float,
    causal: bool,
    window: int,
    tiling: BackwardTiling,
):
    """Two fp32 products go to a vector core, and two matrices come back: 24 bytes for each score, for fp16."""
    heads = all_heads.shape[0]
    queries, keys = length_of(q, heads, dim), length_of(k, heads // group, dim)
    pypto.experimental.set_operation_options(combine_axis=True)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(tiling.merge)
    write_delta(out, grad_out, delta, heads, queries, dim)

    for key in pypto.loop(0, keys, tiling.keys):
        # 1. The queries that see this block. One that sees no key at all is never among them.
        columns, own_query = pypto.min(keys - key, tiling.keys), key + queries - keys
        first = pypto.max(own_query, 0) if causal else 0
        stop = pypto.min(own_query + columns + window - 1, queries) if window else queries
        steps = pypto.max((stop - first + tiling.queries - 1) // tiling.queries, 1) * group

        # 2. All earlier work ends first. After that, no two steps of this block touch the same part of grad_q.
        for kv_head in pypto.loop(heads // group, submit_before_loop=True):
            sum_k = pypto.tensor([tiling.keys, round_up(dim, 16)], pypto.DT_FP32)
            sum_v = pypto.tensor([tiling.keys, round_up(dim, 16)], pypto.DT_FP32)
            for step in pypto.loop(steps):
                head, row = kv_head * group + step % group, first + step // group * tiling.queries
                rows = pypto.min(queries - row, tiling.queries)
                q_block = view_head(q, queries, dim, head, row, tiling.queries, rows)
                grad_block = view_head(grad_out, queries, dim, head, row, tiling.queries, rows)
                k_block = view_head(k, keys, dim, kv_head, key, tiling.keys, columns)
                v_block = view_head(v, keys, dim, kv_head, key, tiling.keys, columns)

                # 3. The weights again, and the gradient of the scores.
                scores, grad_weights = scores_of(q_block, k_block), scores_of(grad_block, v_block)
                set_row_tiles(tiling.queries, tiling.keys)
                log_totals = pypto.view(
                    log_total, [tiling.queries, 1], [head * queries + row, 0], valid_shape=[rows, 1]
                )
                deltas = pypto.view(delta, [tiling.queries, 1], [head * queries + row, 0], valid_shape=[rows, 1])
                pypto.set_pass_options(sg_set_scope=1)
                scores = scores * scale  # EDIT: the scores. Their derivative goes into grad_scores.
                if causal:
                    scores = masked(scores, mask, own_query - row, window)
                weights = pypto.exp(scores - log_totals)
                grad_scores = weights * (grad_weights - deltas)
                weights, grad_scores = from_fp32(weights, q.dtype), from_fp32(grad_scores, q.dtype)
                pypto.set_pass_options(sg_set_scope=-1)

                # 4. This step's part of each of the three sums.
                part_q = product(grad_scores, k_block)
                part_k = product(grad_scores, q_block, a_trans=True)
                part_v = product(weights, grad_block, a_trans=True)
                set_row_tiles(tiling.queries, part_q.shape[1], 16_384)
                so_far = view_head(grad_q, queries, dim, head, row, tiling.queries, rows)
                at = corner(grad_q, queries, dim, head, row)
                pypto.assemble(part_q * scale + so_far, at, new_grad_q)  # tilebook: ignore[unwritten]
                set_row_tiles(tiling.keys, part_k.shape[1], 16_384)
                add_up(step, part_k * scale, sum_k, grad_k, corner(grad_k, keys, dim, kv_head, key))
                add_up(step, part_v, sum_v, grad_v, corner(grad_v, keys, dim, kv_head, key))


def write_delta(
    out: pypto.Tensor, grad_out: pypto.Tensor, delta: pypto.Tensor, heads: Index, queries: Index, dim: int
) -> None:
    set_row_tiles(DELTA_ROWS, round_up(dim, 16))
    for head in pypto.loop(heads, name="delta", idx_name="delta_head"):
        for row in pypto.loop(0, queries, DELTA_ROWS, name="delta_rows", idx_name="delta_row"):
            rows = pypto.min(queries - row, DELTA_ROWS)
            a, b = [to_fp32(view_head(x, queries, dim, head, row, DELTA_ROWS, rows)) for x in (out, grad_out)]
            pypto.assemble(pypto.sum(a * b, -1, True), [head * queries + row, 0], delta)


def add_up(step: Index, part: pypto.Tensor, carried: pypto.Tensor, out: pypto.Tensor, at: list[Index]) -> None:
    """One step of a sum that a loop carries. The last step writes it to `out`."""
    if not pypto.cond(pypto.is_loop_begin(step)):
        part = part + pypto.view(carried, part.shape, [0, 0], valid_shape=part.valid_shape)
    if pypto.cond(pypto.is_loop_end(step)):
        pypto.assemble(from_fp32(part, out.dtype), at, out)
    else:
        carried[:] = part


@tunable
def choose_backward_tiling(span: int, dim: int, dtype: torch.dtype) -> Space[BackwardTiling]:
    """`span` is the most queries that see one key. Each step moves three sums too, so blocks are large."""
    block = 128 if span <= 128 else 256 if span <= 512 else 512
    return Space(
        BackwardTiling(queries=block, keys=min(block, 256), merge=8, reuse=8),
        vary={"queries": (128, 256, 512, 1024), "keys": (128, 256, 512, 1024), "merge": (2, 4, 8), "reuse": (2, 4, 8)},
        fits=lambda t: t.queries % 16 == t.keys % 16 == 0 and t.keys <= 4096,
        small=BackwardTiling(queries=16, keys=32, merge=2, reuse=2),
    )


def launch(
    grad_q: torch.Tensor | None,
    grad_k: torch.Tensor | None,
    grad_v: torch.Tensor | None,
    grad_out: torch.Tensor,
    out: torch.Tensor,
    log_total: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    read: Callable[[torch.Tensor], torch.Tensor] = as_matrix,
) -> None:
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    sum_q = q.new_zeros(q.shape, dtype=torch.float32)
    if keys:
        window, scale = window_for(window, keys), float(dim**-0.5 if scale is None else scale)
        tiling = choose_backward_tiling(min(queries, window or queries), dim, q.dtype)
        log_total = log_total.reshape(-1, 1)
        given = *map(read, (q, k, v, out, grad_out)), log_total, torch.empty_like(log_total)
        sums = sum_q, sum_q, *(k.new_empty(k.shape) if grad is None else grad for grad in (grad_k, grad_v))
        mask = band(q, causal, window, tiling.queries, tiling.keys)
        tensors = *given, *map(as_matrix, sums), q.new_empty(batch * heads), mask
        backward_kernel(*tensors, dim, heads // kv_heads, scale, bool(causal), window, tiling)
    if grad_q is not None:
        grad_q.copy_(sum_q)
