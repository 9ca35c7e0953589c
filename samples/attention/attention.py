"""Attention: softmax(q kᵀ * scale) v. The keys come a block at a time, so no queries × keys tensor ever exists."""

from dataclasses import dataclass

import pypto
import torch

import tilebook
from tilebook.tiles import Space, from_fp32, merge_tiles, not_before, round_up, tunable

from .attention_blocks import as_matrix, corner, length_of, new_state, product, read_state, scores_of, set_row_tiles
from .attention_causal import attend_causally


@dataclass(frozen=True)
class Tiling:
    queries: int  # in a block
    keys: int
    merge: int  # vector tiles in one task
    reuse: int  # cube tiles in one task, which loads an operand that they share once


# The chip takes on loop iterations in batches, and ends each before the next. By default a batch is too small.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": 128})
def attention_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_heads: pypto.Tensor([pypto.DYNAMIC]),  # never read: unlike an int, its length can change with no compile
    dim: int,
    group: int,  # query heads for each head of k and v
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
            rows, q_at = pypto.min(queries - row, tiling.queries), corner(q, queries, dim, head, row)
            carried = new_state(tiling.queries, padded)
            for key in pypto.loop(0, keys, tiling.keys):
                columns = pypto.min(keys - key, tiling.keys)
                k_at, v_at = corner(k, keys, dim, head // group, key), corner(v, keys, dim, head // group, key)
                q_block = pypto.view(q, [tiling.queries, padded], q_at, valid_shape=[rows, dim])
                k_block = pypto.view(k, [tiling.keys, padded], k_at, valid_shape=[columns, dim])
                v_block = pypto.view(v, [tiling.keys, padded], v_at, valid_shape=[columns, dim])

                # Attention over this block alone, but for the division. Each score moves 12 bytes between the cores.
                scores = scores_of(q_block, k_block)
                set_row_tiles(tiling.queries, tiling.keys)
                pypto.set_pass_options(sg_set_scope=1)  # these make one task, which holds nothing else
                scores = scores * scale  # EDIT: the scores.
                top = pypto.amax(scores, -1, True)
                weights = pypto.exp(scores - top)
                total = pypto.sum(weights, -1, True)
                top, weights = not_before(total, top), from_fp32(weights, v.dtype)
                pypto.set_pass_options(sg_set_scope=-1)
                mixed = product(weights, v_block)

                # The online softmax: this block and the earlier ones are rescaled to the higher top, and added.
                set_row_tiles(tiling.queries, padded)
                if not pypto.cond(pypto.is_loop_begin(key)):
                    old_top, old_total, old_mixed = read_state(carried, 0, mixed)
                    higher = pypto.maximum(top, old_top)
                    new, old = pypto.exp(top - higher), pypto.exp(old_top - higher)
                    top, total, mixed = higher, total * new + old_total * old, mixed * new + old_mixed * old
                if pypto.is_loop_end(key):
                    pypto.assemble(from_fp32(mixed / total, out.dtype), corner(out, queries, dim, head, row), out)
                else:  # only what is assigned with [:] reaches the next iteration
                    carried[0][:], carried[1][:], carried[2][:] = top, total, mixed


@tunable
def choose_tiling(queries: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """The number of keys plays no part, so a cache can grow with no compile. Few queries often mean many keys."""
    block, keys = (16, 2048) if queries <= 16 else (128, 512) if queries <= 512 else (256, 1024)
    return Space(
        Tiling(block, keys, merge=8, reuse=8),
        vary={
            "keys": (128, 256, 512, 1024, 2048),
            "queries": (16, 64, 128, 256, 512),
            "merge": (2, 4, 8, 16),
            "reuse": (1, 2, 4, 8, 16),
        },
        fits=lambda t: t.queries % 16 == t.keys % 16 == 0 and t.keys <= 4096,
        small=Tiling(16, 32, merge=2, reuse=2),
    )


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
    group, scale = heads // kv_heads, float(dim**-0.5 if scale is None else scale)
    if queries == 1:  # it sees every key, so a group's heads can stand in for the queries of one head
        out, q = [x[:, 0].unflatten(1, (kv_heads, group)).transpose(1, 2) for x in (out, q)]
        queries, heads, group, causal = group, kv_heads, 1, False
    tensors = *map(as_matrix, (q, k, v, out)), q.new_empty(batch * heads)
    if causal:
        attend_causally(tensors, queries, dim, group, scale)
    else:
        attention_kernel(*tensors, dim, group, scale, choose_tiling(queries, dim, q.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
