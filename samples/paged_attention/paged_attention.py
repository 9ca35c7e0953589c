"""Attention for one new token of each sequence, whose keys and values lie in pages that a table lists.

You will learn to take a loop's count, an `if` and an address from a tensor. The second kernel fills the pages.
"""

from dataclasses import dataclass

import pypto
import torch

import tilebook
from tilebook.tiles import Space, UnsupportedError, chip, from_fp32, in_flight, round_up, tunable

LOWEST = torch.finfo(torch.float32).min
WIDEST_SLOT = 16_384  # elements: a tile holds whole slots


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def paged_attention_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a row for each head of each sequence
    k_cache: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # a row for each slot, with its heads side by side
    v_cache: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    page_table: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    lengths: pypto.Tensor([pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    page_size: int,
    group: int,  # query heads for each head of k and v
    scale: float,
    piece: int,  # keys in a block: a page, or an equal part of a large one
):
    """Each key and value that is in use is read once, for all the queries of its group."""
    dim, kv_heads = q.shape[1], k_cache.shape[1] // q.shape[1]
    keys, width = round_up(piece, 16), round_up(dim, 16)  # the cube unit wants sizes in 16s
    pypto.set_cube_tile_shapes([32, 32], [64, 256], [128, 128])
    pypto.set_vec_tile_shapes(32, 256)  # whole rows, of scores and of values
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases
    zero_empty_sequences(lengths, kv_heads * group, out)

    for sequence in pypto.loop(lengths.shape[0]):
        # 1. An element of an int32 tensor is a scalar, which the chip reads as it hands out the work.
        length = pypto.max(lengths[sequence], 0)
        for head in pypto.loop(kv_heads):
            row = (sequence * kv_heads + head) * group
            old_top, old_total = pypto.tensor([group, 1], pypto.DT_FP32), pypto.tensor([group, 1], pypto.DT_FP32)
            old_mixed = pypto.tensor([group, width], pypto.DT_FP32)

            # 2. Such a scalar can end a loop, place a view, and give a valid shape.
            for start in pypto.loop(0, length, piece):
                slot = page_table[sequence, start // page_size] * page_size + start % page_size
                valid = [pypto.min(length - start, piece), dim]
                k_block = pypto.view(k_cache, [keys, width], [slot, head * dim], valid_shape=valid)
                v_block = pypto.view(v_cache, [keys, width], [slot, head * dim], valid_shape=valid)
                q_block = pypto.view(q, [group, width], [row, 0], valid_shape=[group, dim])

                # 3. The rest is the online softmax of the attention sample.
                scores = pypto.matmul(q_block, k_block, pypto.DT_FP32, b_trans=True)
                scores = scores * scale  # EDIT: the scores.
                top = pypto.maximum(pypto.amax(scores, -1, True), LOWEST)  # all may be -inf, and -inf - -inf is NaN
                weights = pypto.exp(scores - top)
                total = pypto.sum(weights, -1, True)
                mixed = pypto.matmul(from_fp32(weights, q.dtype), v_block, pypto.DT_FP32)
                if not pypto.cond(pypto.is_loop_begin(start)):
                    so_far = pypto.view(old_mixed, [group, width], [0, 0], valid_shape=[group, dim])
                    top, total, mixed = join([top, total, mixed], [old_top, old_total, so_far])
                if pypto.is_loop_end(start):
                    pypto.assemble(from_fp32(mixed / total, out.dtype), [row, 0], out)
                else:
                    old_top[:], old_total[:], old_mixed[:] = top, total, mixed


def zero_empty_sequences(lengths: pypto.Tensor, heads: int, out: pypto.Tensor) -> None:
    """A loop over no keys writes nothing. The chip decides this `if`, as its condition comes from a tensor."""
    for sequence in pypto.loop(lengths.shape[0], name="empty", idx_name="maybe_empty"):
        if pypto.cond(lengths[sequence] <= 0):
            pypto.assemble(pypto.full([heads, out.shape[1]], 0.0, out.dtype), [sequence * heads, 0], out)


def join(new: list[pypto.Tensor], old: list[pypto.Tensor]) -> list[pypto.Tensor]:
    """Two blocks' top score, total weight and mixed values, rescaled to the higher top and added."""
    top = pypto.maximum(new[0], old[0])
    new_share, old_share = pypto.exp(new[0] - top), pypto.exp(old[0] - top)
    return [top, new[1] * new_share + old[1] * old_share, new[2] * new_share + old[2] * old_share]


def piece_of(page_size: int, most: int = 128) -> int:
    """The largest equal part of a page, in 16s if there is such a one."""
    return max([n for n in range(1, most + 1) if page_size % n == 0], key=lambda n: (n % 16 == 0, n))


def cache_rows(cache: torch.Tensor) -> torch.Tensor:
    """A row for each slot. Only a contiguous cache is read where it lies."""
    if cache.numel() > chip.MAX_ELEMENTS or cache.shape[2] * cache.shape[3] > WIDEST_SLOT:
        raise UnsupportedError(
            f"A paged cache holds up to {chip.MAX_ELEMENTS:,} elements, and {WIDEST_SLOT:,} in a slot, got shape "
            f"{list(cache.shape)}. Split its heads between two caches."
        )
    return cache.contiguous().flatten(2).flatten(0, 1)


def as_matrices(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    out: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The kernel's tensors."""
    if not k_cache.numel() or not page_table.numel():  # kernels take no empty tensors, so a table of no page stands in
        k_cache = v_cache = q.new_empty(1, *k_cache.shape[1:])
        page_table = page_table.new_full((len(q), 1), -1)
    tables = page_table.contiguous(), lengths.contiguous()
    return q.contiguous().flatten(0, 1), cache_rows(k_cache), cache_rows(v_cache), *tables, out.flatten(0, 1)


def launch_paged_attention(
    out: torch.Tensor,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float | None,
) -> None:
    (_, heads, dim), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    tensors, scale = as_matrices(q, k_cache, v_cache, page_table, lengths, out), dim**-0.5 if scale is None else scale
    paged_attention_kernel(*tensors, page_size, heads // kv_heads, float(scale), piece_of(page_size))


@dataclass(frozen=True)
class WriteTiling:
    rows: int  # tokens in a block
    tile_rows: int


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def write_kernel(
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    k_cache: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v_cache: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    slots: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    tiling: WriteTiling,
):
    """Tasks write their tokens side by side, so no two tokens may have one slot."""
    tokens, width = k.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, width)
    pypto.experimental.set_operation_options(combine_axis=False)
    for row in pypto.loop(0, tokens, tiling.rows):
        rows = pypto.min(tokens - row, tiling.rows)
        at = pypto.view(slots, [tiling.rows, 1], [row, 0], valid_shape=[rows, 1])
        k_block = pypto.view(k, [tiling.rows, width], [row, 0], valid_shape=[rows, width])
        v_block = pypto.view(v, [tiling.rows, width], [row, 0], valid_shape=[rows, width])
        # Row i of the block goes to row at[i] of the cache. The move says that the cache itself has changed.
        k_cache.move(pypto.scatter_update(k_cache, -2, at, k_block))
        v_cache.move(pypto.scatter_update(v_cache, -2, at, v_block))


@tunable
def choose_write_tiling(tokens: int, width: int, dtype: torch.dtype) -> Space[WriteTiling]:
    """Each iteration changes the cache, so it waits for the one before. One block must keep all the cores busy."""
    most = min(chip.UB_SAFE_BYTES // 2 // (round_up(width, 16) * dtype.itemsize + chip.ALIGN_BYTES), 64)
    cores = chip.current().vector_cores
    tiles = next((n for n in (1, 4, cores // 2) if n * most >= tokens), cores)
    return Space(
        WriteTiling(rows=tiles * most, tile_rows=most),
        vary={"rows": [n * most for n in (1, 4, cores // 2, cores, 2 * cores)], "tile_rows": (1, 4, 8, 16, 32, 64)},
        fits=lambda t: t.tile_rows <= most and t.rows <= 128 * t.tile_rows,
        small=WriteTiling(rows=8, tile_rows=min(most, 4)),
    )


def launch_write_kv_cache(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    if not len(slots):
        return
    caches = cache_rows(k_cache), cache_rows(v_cache)
    tiling = choose_write_tiling(len(slots), caches[0].shape[1], k.dtype)
    write_kernel(k.contiguous().flatten(1), v.contiguous().flatten(1), *caches, slots.contiguous()[:, None], tiling)
    for cache, rows in zip((k_cache, v_cache), caches, strict=True):
        if not cache.is_contiguous():
            cache.copy_(rows.view(cache.shape))


if __name__ == "__main__":
    tilebook.main(__file__)
