"""Attention over packed sequences, which lie end to end with no padding.

You will learn how one launch serves a ragged batch: the chip reads where each sequence starts, and its loops follow.
"""

from dataclasses import dataclass
from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import Space, ceil_div, from_fp32, in_flight, merge_tiles, round_up, tunable, wait_for

from .blocks import as_matrix, band, kernel_options, masked, product, scores_of, set_row_tiles, span, view_head

ROWS = [pypto.DYNAMIC, pypto.STATIC]
LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Tiling:
    queries: int  # in a block
    keys: int
    merge: int  # vector tiles in one task
    reuse: int  # cube tiles in one task


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def varlen_kernel(  # tilebook: ignore[unwritten]
    q: pypto.Tensor(ROWS),
    k: pypto.Tensor(ROWS),
    v: pypto.Tensor(ROWS),
    q_offsets: pypto.Tensor([pypto.DYNAMIC]),
    k_offsets: pypto.Tensor([pypto.DYNAMIC]),
    mask: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor(ROWS),  # 0 at first: the loops pass over the queries that see no key
    log_total: pypto.Tensor(ROWS),  # for the backward: a column, with each head's tokens in turn
    out_again: pypto.Tensor(ROWS),  # the same two, for blocks that were joined. If two paths through the loop wrote
    log_again: pypto.Tensor(ROWS),  # one parameter, PyPTO 9.1 would make neighbouring blocks take turns.
    dim: int,
    group: int,  # query heads for each head of k and v
    scale: float,
    causal: bool,
    window: int,
    tiling: Tiling,
):
    tokens, padded = q.shape[0], round_up(dim, 16)
    pypto.experimental.set_operation_options(combine_axis=True)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(tiling.merge)

    for sequence in pypto.loop(q_offsets.shape[0] - 1, idx_name="sequence"):
        # 1. Where this sequence lies. All the loops below count from its start.
        (q_start, queries), (k_start, keys) = span(q_offsets, sequence, tokens), span(k_offsets, sequence, k.shape[0])
        for row in pypto.loop(pypto.max(queries - keys, 0) if causal else 0, queries, tiling.queries, idx_name="row"):
            # 2. The keys that this block of queries sees. A block of keys that is all hidden costs nothing.
            rows, diagonal = pypto.min(queries - row, tiling.queries), row + keys - queries
            first, stop = pypto.max(diagonal - window + 1, 0) if window else 0, diagonal + rows if causal else keys
            for head in pypto.loop(q.shape[1] // dim, idx_name="head"):
                # 3. The online softmax of the attention sample.
                old_top = pypto.tensor([tiling.queries, 1], pypto.DT_FP32)
                old_total = pypto.tensor([tiling.queries, 1], pypto.DT_FP32)
                old_mixed = pypto.tensor([tiling.queries, padded], pypto.DT_FP32)
                for key in pypto.loop(first, stop, tiling.keys, idx_name="key"):
                    columns = pypto.min(stop - key, tiling.keys)
                    q_block = view_head(q, dim, head, q_start + row, tiling.queries, rows)
                    k_block = view_head(k, dim, head // group, k_start + key, tiling.keys, columns)
                    v_block = view_head(v, dim, head // group, k_start + key, tiling.keys, columns)

                    scores = scores_of(q_block, k_block)
                    set_row_tiles(tiling.queries, tiling.keys)
                    pypto.set_pass_options(sg_set_scope=1)
                    scores = scores * scale  # EDIT: the scores.
                    if causal:
                        scores = masked(scores, mask, key - diagonal, window)
                    top = pypto.maximum(pypto.amax(scores, -1, True), LOWEST)
                    weights = pypto.exp(scores - top)
                    total = pypto.sum(weights, -1, True)
                    top, weights = wait_for(total, top), from_fp32(weights, v.dtype)
                    pypto.set_pass_options(sg_set_scope=-1)
                    mixed = product(weights, v_block)

                    set_row_tiles(tiling.queries, padded)
                    is_joined = not pypto.cond(pypto.is_loop_begin(key))
                    result, kept = (out_again, log_again) if is_joined else (out, log_total)
                    if is_joined:
                        top, total, mixed = join([top, total, mixed], [old_top, old_total, old_mixed])
                    if pypto.is_loop_end(key):
                        at, kept_at = [q_start + row, head * dim], [head * tokens + q_start + row, 0]
                        pypto.assemble(from_fp32(mixed / total, out.dtype), at, result)  # tilebook: ignore[unwritten]
                        pypto.assemble(top + pypto.log(total), kept_at, kept)  # tilebook: ignore[unwritten]
                    else:
                        old_top[:], old_total[:], old_mixed[:] = top, total, mixed


def join(new: list[pypto.Tensor], carried: list[pypto.Tensor]) -> list[pypto.Tensor]:
    """Two states of top score, total weight and mixed values. What a loop carries has lost its valid shape."""
    rows, dim = new[2].valid_shape
    old = [pypto.view(x, x.shape, [0, 0], valid_shape=[rows, n]) for x, n in zip(carried, (1, 1, dim), strict=True)]
    top = pypto.maximum(new[0], old[0])
    new_share, old_share = pypto.exp(new[0] - top), pypto.exp(old[0] - top)
    return [top, new[1] * new_share + old[1] * old_share, new[2] * new_share + old[2] * old_share]


@tunable(dynamic=0)
def choose_tiling(window: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """No length plays a part, as only the chip knows them. A window's keys are cut into equal blocks."""
    queries = 128 if 0 < window <= 64 else 256
    seen = window + queries - 1
    keys = round_up(ceil_div(seen, ceil_div(seen, 512)), 128) if window else 512
    return Space(
        Tiling(queries=queries, keys=keys, merge=16, reuse=8),
        vary={"queries": (16, 128, 256, 512), "keys": (128, 256, 512, 1024), "merge": (4, 8, 16), "reuse": (2, 4, 8)},
        fits=lambda t: t.queries % 16 == t.keys % 16 == 0 and t.keys <= 4096,
        small=Tiling(queries=16, keys=32, merge=2, reuse=2),
    )


def attend(
    out: torch.Tensor, log_total: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    q_offsets: torch.Tensor, k_offsets: torch.Tensor, *options: Any,
) -> None:  # fmt: skip
    out.zero_()
    if len(k) and len(q_offsets) > 1:  # kernels take no empty tensors
        dim, group, scale, causal, window = kernel_options(q, k, *options)
        tiling = choose_tiling(window, dim, q.dtype)
        given = *map(as_matrix, (q, k, v)), q_offsets.contiguous(), k_offsets.contiguous()
        mask = band(q, causal, window, tiling.queries, tiling.keys)
        results = as_matrix(out), log_total.view(-1, 1)
        varlen_kernel(*given, mask, *results, *results, dim, group, scale, causal, window, tiling)


def launch(out: torch.Tensor, *arguments: Any) -> None:
    attend(out, out.new_empty(out.shape[:2], dtype=torch.float32), *arguments)


def launch_keeping(out: torch.Tensor, kept_out: torch.Tensor, log_total: torch.Tensor, *arguments: Any) -> None:
    """Runs in place of `launch` when a gradient will be needed. The caller may change `out`, so a copy is kept."""
    attend(out, log_total.zero_(), *arguments)
    kept_out.copy_(out)


if __name__ == "__main__":
    tilebook.main(__file__)
