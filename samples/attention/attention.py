"""Attention: softmax(q kᵀ * scale) v. The keys come a block at a time, so no queries × keys tensor ever exists."""

from dataclasses import dataclass

import pypto
import torch

import tilebook
from tilebook.tiles import Space, ceil_div, chip, from_fp32, merge_tiles, round_up, tunable

from .attention_blocks import State, new_state, one_task, product, set_row_tiles, stored_after
from .attention_diagonal import attend_diagonal, causal_triangle
from .attention_heads import as_matrix, corner, length_of, view_head


@dataclass(frozen=True)
class Tiling:
    queries: int  # in a block
    keys: int
    strip: int  # queries in one step of the diagonal's staircase
    tile_elements: int  # in a vector tile, which holds whole rows of a block's scores
    merge: int  # vector tiles in one task
    reuse: int  # cube tiles in one task, which loads an operand that they share once


# The chip takes on loop iterations in batches, and ends each before the next. By default a batch is too small.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": 128})
def attention_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    triangle: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    all_heads: pypto.Tensor([pypto.DYNAMIC]),  # never read: unlike an int, its length can change with no compile
    dim: int,
    group: int,  # query heads for each head of k and v
    causal: bool,
    scale: float,
    tiling: Tiling,
):
    heads, padded = all_heads.shape[0], round_up(dim, 16)
    queries, keys = length_of(q, heads, dim), length_of(k, heads // group, dim)
    pypto.experimental.set_operation_options(combine_axis=True)  # one value for each row is never spread to a tile
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(tiling.merge)

    for head in pypto.loop(heads):
        for row in pypto.loop(0, queries, tiling.queries):
            rows = pypto.min(queries - row, tiling.queries)
            common = row + keys - queries if causal else keys  # these keys need no mask; the diagonal comes after them
            carried = new_state(tiling.queries, padded)
            for step in pypto.loop((common + tiling.keys - 1) // tiling.keys + int(causal)):
                # PyPTO compiles the body once for each pair of answers.
                is_first, is_last = (
                    bool(pypto.cond(pypto.is_loop_begin(step))),
                    bool(pypto.cond(pypto.is_loop_end(step))),
                )
                q_block = view_head(q, queries, dim, head, row, tiling.queries, rows)
                if causal and is_last:
                    k_block = view_head(k, keys, dim, head // group, common, tiling.queries, rows)
                    v_block = view_head(v, keys, dim, head // group, common, tiling.queries, rows)
                    states = attend_diagonal(q_block, k_block, v_block, triangle, scale, tiling.tile_elements, is_first)
                else:
                    columns = pypto.min(common - step * tiling.keys, tiling.keys)
                    k_block = view_head(k, keys, dim, head // group, step * tiling.keys, tiling.keys, columns)
                    v_block = view_head(v, keys, dim, head // group, step * tiling.keys, tiling.keys, columns)
                    states = {0: attend(q_block, k_block, v_block, scale, tiling.tile_elements)}

                for first in list(states):  # the diagonal comes in strips, each under its first query
                    set_row_tiles(states[first][2].shape, 8192)
                    top, total, mixed = states[first] if is_first else combine(states[first], carried, first)
                    if is_last:  # a diagonal with no keys before it comes finished
                        result = mixed if causal and is_first else from_fp32(mixed / total, out.dtype)
                        pypto.assemble(result, corner(out, queries, dim, head, row + first), out)
                    else:  # only what is assigned with [:] reaches the next iteration
                        carried[0][:], carried[1][:], carried[2][:] = top, total, mixed


def attend(q: pypto.Tensor, k: pypto.Tensor, v: pypto.Tensor, scale: float, tile_elements: int) -> State:
    """Attention over one block of keys, but for the division. It needs no other block, so all can run at once."""
    set_row_tiles([q.shape[0], k.shape[0]], tile_elements)
    scores = product(q, k, b_trans=True)
    with one_task():  # 4 bytes are read and 2 written for each score
        scores = scores * scale  # EDIT: the scores. attend_strip has them too.
        top = pypto.amax(scores, -1, True)
        weights = pypto.exp(scores - top)
        total = pypto.sum(weights, -1, True)
        top, weights = stored_after(total, top), from_fp32(weights, v.dtype)
    return top, total, product(weights, v)


def combine(new: State, carried: State, first: int) -> State:
    """The online softmax: both sides are rescaled to the higher of their top scores, and added."""
    old_top, old_total, old_mixed = [  # what is carried loses its valid shape
        pypto.view(old, like.shape, [first, 0], valid_shape=like.valid_shape)
        for old, like in zip(carried, new, strict=True)
    ]
    new_top, new_total, new_mixed = new
    top = pypto.maximum(new_top, old_top)
    old_share, new_share = pypto.exp(old_top - top), pypto.exp(new_top - top)
    return top, new_total * new_share + old_total * old_share, new_mixed * new_share + old_mixed * old_share


@tunable
def choose_tiling(queries: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """The number of keys plays no part, so a cache can grow with no compile. The queries have six block sizes."""
    even = ceil_div(queries, ceil_div(queries, 1024))
    block = min(size for size in (16, 128, 256, 512, 768, 1024) if size >= even)
    most = chip.REDUCE_TILE_BYTES // 4

    def fits(t: Tiling) -> bool:
        aligned = t.keys % 16 == t.strip % 16 == t.queries % t.strip == 0
        return aligned and t.strip <= 128 and 8 * max(t.queries, t.keys) <= t.tile_elements <= most

    vary = {
        "merge": (2, 4, 8, 16),
        "reuse": (1, 2, 4, 8),
        "keys": (128, 256, 512, 768, 1024, 2048),
        "queries": (16, 64, 128, 256, 384, 512, 768, 1024),
        "tile_elements": (8192, 12288, most),
        "strip": (16, 64, 128),
    }
    rule = Tiling(block, max(block, 512) if block > 16 else 1024, min(block, 128), 12288, 8, 4)
    return Space(rule, vary=vary, fits=fits, small=Tiling(32, 48, 16, 512, 2, 2))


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
    group = heads // kv_heads
    if queries == 1:  # it sees every key, so a group's heads can stand in for the queries of one head
        out, q = [x[:, 0].unflatten(1, (kv_heads, group)).transpose(1, 2) for x in (out, q)]
        queries, heads, group, causal = group, kv_heads, 1, False
    tiling = choose_tiling(queries, dim, q.dtype)
    tensors = *map(as_matrix, (q, k, v, out)), causal_triangle(tiling.strip, causal, q), q.new_empty(batch * heads)
    attention_kernel(*tensors, dim, group, bool(causal), float(dim**-0.5 if scale is None else scale), tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
