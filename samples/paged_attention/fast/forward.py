"""Paged attention with many pages and several heads in a block, so that loads are wide and joins are few."""

from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, chip, from_fp32, in_flight, merge_tiles, round_up, tunable

from .. import paged_attention as plain
from .heads import own_columns, set_row_tiles, spread_queries, times_pieces


@dataclass(frozen=True)
class Tiling:
    piece: int  # keys in one load: a page, or an equal part of a large one
    pieces: int  # in a block
    heads: int  # of k and v, side by side in a block
    reuse: int  # pieces in one task, which loads the queries once


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def many_pages_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a row for each head of each sequence
    k_cache: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a row for each slot, with its heads side by side
    v_cache: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    page_table: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    lengths: pypto.Tensor([pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    page_size: int,
    group: int,  # query heads for each head of k and v
    scale: float,
    tiling: Tiling,
):
    dim, keys, rows = q.shape[1], tiling.pieces * tiling.piece, tiling.heads * group
    kv_heads, width = k_cache.shape[1] // dim, tiling.heads * dim
    pypto.experimental.set_operation_options(combine_axis=dim > 1)  # one value for each row is never spread to a tile
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    merge_tiles(2)
    set_row_tiles(kv_heads * group, dim)
    plain.zero_empty_sequences(lengths, kv_heads * group, out)

    for sequence in pypto.loop(lengths.shape[0]):
        length = pypto.max(lengths[sequence], 0)
        for head in pypto.loop(0, kv_heads, tiling.heads):
            row = (sequence * kv_heads + head) * group
            old_top, old_total = pypto.tensor([rows, 1], pypto.DT_FP32), pypto.tensor([rows, 1], pypto.DT_FP32)
            old_mixed = pypto.tensor([rows, dim], pypto.DT_FP32)
            for start in pypto.loop(0, length, keys):
                slots = first_slots(page_table, sequence, start, length, page_size, tiling)
                k_block = gather(k_cache, slots, head * dim, width, length - start, tiling.piece)
                v_block = gather(v_cache, slots, head * dim, width, length - start, tiling.piece)
                scores = times_pieces(spread_queries(q, row, tiling.heads, group), k_block, tiling.piece, True)
                set_row_tiles(rows, keys)
                pypto.set_pass_options(sg_set_scope=1)  # these make one task, which holds nothing else
                scores = scores * scale  # EDIT: the scores.
                top = pypto.maximum(pypto.amax(scores, -1, True), plain.LOWEST)
                weights = pypto.exp(scores - top)
                total, weights = pypto.sum(weights, -1, True), from_fp32(weights, q.dtype)
                pypto.set_pass_options(sg_set_scope=-1)
                mixed = own_columns(times_pieces(weights, v_block, tiling.piece, False), group, dim)
                if pypto.is_loop_begin(start):
                    mixed = mixed * 1.0  # if an assembled tensor is carried, PyPTO 9.1 makes all sequences take turns
                else:
                    top, total, mixed = plain.join([top, total, mixed], [old_top, old_total, old_mixed])
                if pypto.is_loop_end(start):
                    pypto.assemble(from_fp32(mixed / total, out.dtype), [row, 0], out)
                else:
                    old_top[:], old_total[:], old_mixed[:] = top, total, mixed


Index = int | pypto.SymbolicScalar


def first_slots(
    page_table: pypto.Tensor, sequence: Index, start: Index, length: Index, page_size: int, tiling: Tiling
) -> list[Index]:
    """The slot where each piece of a block starts. The table is never read past the sequence's last page."""
    tokens = [pypto.min(start + piece * tiling.piece, length - 1) for piece in range(tiling.pieces)]
    return [page_table[sequence, token // page_size] * page_size + token % page_size for token in tokens]


def gather(cache: pypto.Tensor, slots: list[Index], column: Index, width: int, left: Index, piece: int) -> pypto.Tensor:
    """The pieces as one block, of which `left` rows are in use. Valid shapes keep all other slots out of the result.

    Nothing is copied: a cube tile that is one piece is loaded straight from the cache. A partial one is still loaded
    whole, which tilebook's docs/sim.md explains.
    """
    keys, padded = len(slots) * piece, round_up(width, 16)
    block = pypto.tensor([keys, padded], cache.dtype)
    set_row_tiles(piece, padded)
    for first, slot in zip(range(0, keys, piece), slots, strict=True):
        used = pypto.max(pypto.min(left - first, piece), 0)
        pypto.assemble(pypto.view(cache, [piece, padded], [slot, column], valid_shape=[used, width]), [first, 0], block)
    return pypto.view(block, block.shape, [0, 0], valid_shape=[pypto.min(left, keys), width])


@tunable
def choose_tiling(batch: int, page_size: int, kv_heads: int, group: int, dim: int, dtype: torch.dtype) -> Space[Tiling]:
    """No length plays a part, as only the chip knows them."""

    def fits(t: Tiling) -> bool:
        keys, row_bytes = t.piece * t.pieces, t.heads * dim * dtype.itemsize
        divides = page_size % t.piece == kv_heads % t.heads == keys % 16 == 0
        return divides and t.piece <= 128 and keys <= 4096 and row_bytes <= 2 * chip.KB

    def tiling(most_piece: int, keys: int, most_rows: int) -> Tiling:
        piece = plain.piece_of(page_size, most_piece)
        pieces = 16 if piece % 16 else min(keys // piece, 32)
        stacks = [
            Tiling(piece=piece, pieces=pieces, heads=heads, reuse=8)
            for heads in range(1, max(most_rows // group, 1) + 1)
        ]
        return [t for t in stacks if fits(t)][-1]

    vary = {"pieces": (2, 4, 8, 16, 32), "heads": (1, 2, 3, 4, 5, 6, 8, 12, 16), "reuse": (1, 2, 4, 8, 16)}
    return Space(tiling(128, 1024, 16), vary=vary, fits=fits, small=tiling(16, 32, 2 * group))


def launch_paged_attention(
    out: torch.Tensor,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float | None,
) -> None:
    (batch, heads, dim), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    if (group := heads // kv_heads) > 32 and dim % 16:  # the device code that PyPTO 0.2.0 makes of this is wrong
        return plain.launch_paged_attention(out, q, k_cache, v_cache, page_table, lengths, scale)
    tensors = plain.as_matrices(q, k_cache, v_cache, page_table, lengths, out)
    tiling = choose_tiling(batch, page_size, kv_heads, group, dim, q.dtype)
    many_pages_kernel(*tensors, page_size, group, float(dim**-0.5 if scale is None else scale), tiling)
