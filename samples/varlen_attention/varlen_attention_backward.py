"""The gradients of packed attention, by the formulas and in the order of attention's own backward.

The blocks of keys take turns to add to grad_q. Sequences share no query, so turn n takes the n-th block of them all.
"""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import Space, from_fp32, in_flight, merge_tiles, round_up, to_fp32, tunable

from .blocks import Index, as_matrix, band, kernel_options, masked, product, scores_of, set_row_tiles, span, view_head
from .varlen_attention import ROWS, Tiling

DELTA_ROWS = 512


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def varlen_backward_kernel(  # tilebook: ignore[unwritten]
    q: pypto.Tensor(ROWS),
    k: pypto.Tensor(ROWS),
    v: pypto.Tensor(ROWS),
    out: pypto.Tensor(ROWS),
    grad_out: pypto.Tensor(ROWS),
    q_offsets: pypto.Tensor([pypto.DYNAMIC]),
    k_offsets: pypto.Tensor([pypto.DYNAMIC]),
    mask: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    log_total: pypto.Tensor(ROWS),  # a column, with each head's tokens in turn
    delta: pypto.Tensor(ROWS),  # scratch of that shape
    grad_q: pypto.Tensor(ROWS),  # in fp32. All three gradients are 0 at first.
    new_grad_q: pypto.Tensor(ROWS),  # the same memory, to write to
    grad_k: pypto.Tensor(ROWS),
    grad_v: pypto.Tensor(ROWS),
    dim: int,
    group: int,
    scale: float,
    causal: bool,
    window: int,
    tiling: Tiling,
):
    tokens, padded = q.shape[0], round_up(dim, 16)
    pypto.experimental.set_operation_options(combine_axis=True)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(tiling.merge)
    write_delta(out, grad_out, delta, dim)

    for key in pypto.loop(0, k.shape[0], tiling.keys, idx_name="key"):  # one sequence could have all the keys
        for sequence in pypto.loop(q_offsets.shape[0] - 1, idx_name="sequence", submit_before_loop=True):
            q_start, queries = span(q_offsets, sequence, tokens)
            k_start, keys = span(k_offsets, sequence, k.shape[0])
            # The queries that see this block. There are none if the sequence has ended, or a window hides it.
            columns, own_query = pypto.min(keys - key, tiling.keys), key + queries - keys
            first = pypto.max(own_query, 0) if causal else 0
            stop = pypto.min(own_query + columns + window - 1, queries) if window else queries
            seeing = pypto.max(stop - first, 0) * pypto.min(pypto.max(columns, 0), 1)
            for kv_head in pypto.loop(pypto.min(seeing, 1) * (k.shape[1] // dim), idx_name="kv_head"):
                sum_k = pypto.tensor([tiling.keys, padded], pypto.DT_FP32)
                sum_v = pypto.tensor([tiling.keys, padded], pypto.DT_FP32)
                for step in pypto.loop((seeing + tiling.queries - 1) // tiling.queries * group, idx_name="step"):
                    head, row = kv_head * group + step % group, first + step // group * tiling.queries
                    rows, kept_at = pypto.min(queries - row, tiling.queries), [head * tokens + q_start + row, 0]
                    q_block = view_head(q, dim, head, q_start + row, tiling.queries, rows)
                    grad_block = view_head(grad_out, dim, head, q_start + row, tiling.queries, rows)
                    k_block = view_head(k, dim, kv_head, k_start + key, tiling.keys, columns)
                    v_block = view_head(v, dim, kv_head, k_start + key, tiling.keys, columns)

                    scores, grad_weights = scores_of(q_block, k_block), scores_of(grad_block, v_block)
                    set_row_tiles(tiling.queries, tiling.keys)
                    log_totals = pypto.view(log_total, [tiling.queries, 1], kept_at, valid_shape=[rows, 1])
                    deltas = pypto.view(delta, [tiling.queries, 1], kept_at, valid_shape=[rows, 1])
                    pypto.set_pass_options(sg_set_scope=1)
                    scores = scores * scale  # EDIT: the scores. Their derivative goes into grad_scores.
                    if causal:
                        scores = masked(scores, mask, own_query - row, window)
                    weights = pypto.exp(scores - log_totals)
                    grad_scores = weights * (grad_weights - deltas)
                    weights, grad_scores = from_fp32(weights, q.dtype), from_fp32(grad_scores, q.dtype)
                    pypto.set_pass_options(sg_set_scope=-1)

                    part_q = product(grad_scores, k_block)
                    part_k = product(grad_scores, q_block, a_trans=True)
                    part_v = product(weights, grad_block, a_trans=True)
                    set_row_tiles(tiling.queries, padded, 16_384)
                    summed = part_q * scale + view_head(grad_q, dim, head, q_start + row, tiling.queries, rows)
                    pypto.assemble(summed, [q_start + row, head * dim], new_grad_q)  # tilebook: ignore[unwritten]
                    set_row_tiles(tiling.keys, padded, 16_384)
                    add_up(step, part_k * scale, sum_k, grad_k, [k_start + key, kv_head * dim])
                    add_up(step, part_v, sum_v, grad_v, [k_start + key, kv_head * dim])


def write_delta(out: pypto.Tensor, grad_out: pypto.Tensor, delta: pypto.Tensor, dim: int) -> None:
    """sum(grad_out * out) for each head of each token."""
    tokens = out.shape[0]
    set_row_tiles(DELTA_ROWS, round_up(dim, 16))
    for head in pypto.loop(out.shape[1] // dim, name="delta", idx_name="delta_head"):
        for row in pypto.loop(0, tokens, DELTA_ROWS, name="delta_rows", idx_name="delta_row"):
            rows = pypto.min(tokens - row, DELTA_ROWS)
            a, b = [to_fp32(view_head(x, dim, head, row, DELTA_ROWS, rows)) for x in (out, grad_out)]
            pypto.assemble(pypto.sum(a * b, -1, True), [head * tokens + row, 0], delta)


def add_up(step: Index, part: pypto.Tensor, carried: pypto.Tensor, out: pypto.Tensor, at: list[Index]) -> None:
    """One step of a sum that a loop carries. The last step writes it to `out`."""
    if not pypto.cond(pypto.is_loop_begin(step)):
        part = part + pypto.view(carried, part.shape, [0, 0], valid_shape=part.valid_shape)
    if pypto.cond(pypto.is_loop_end(step)):
        pypto.assemble(from_fp32(part, out.dtype), at, out)  # tilebook: ignore[unwritten]
    else:
        carried[:] = part


@tunable(dynamic=0)
def choose_backward_tiling(window: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    return Space(
        Tiling(queries=256 if 0 < window <= 256 else 512, keys=256, merge=8, reuse=8),
        vary={"queries": (128, 256, 512), "keys": (128, 256, 512, 1024), "merge": (4, 8), "reuse": (2, 4, 8)},
        fits=lambda t: t.queries % 16 == t.keys % 16 == 0 and t.keys <= 4096,
        small=Tiling(queries=16, keys=32, merge=2, reuse=2),
    )


def launch(
    grad_q: torch.Tensor | None, grad_k: torch.Tensor | None, grad_v: torch.Tensor | None, grad_out: torch.Tensor,
    out: torch.Tensor, log_total: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    q_offsets: torch.Tensor, k_offsets: torch.Tensor, *options: Any,
) -> None:  # fmt: skip
    sum_q = q.new_zeros(q.shape, dtype=torch.float32)
    sums = sum_q, sum_q, *(k.new_empty(k.shape) if grad is None else grad.zero_() for grad in (grad_k, grad_v))
    if q.numel() and len(k) and len(q_offsets) > 1:
        dim, group, scale, causal, window = kernel_options(q, k, *options)
        tiling = choose_backward_tiling(window, dim, q.dtype)
        given = *map(as_matrix, (q, k, v, out, grad_out)), q_offsets.contiguous(), k_offsets.contiguous()
        column, mask = log_total.reshape(-1, 1), band(q, causal, window, tiling.queries, tiling.keys)
        tensors = *given, mask, column, torch.empty_like(column), *map(as_matrix, sums)
        varlen_backward_kernel(*tensors, dim, group, scale, causal, window, tiling)
    if grad_q is not None:
        grad_q.copy_(sum_q)


if __name__ == "__main__":
    tilebook.main(__file__)
