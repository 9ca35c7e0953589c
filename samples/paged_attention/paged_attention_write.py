"""Writes new tokens' keys and values into their slots of a paged cache, in place."""

from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, UnsupportedError, chip, round_up, tunable

WIDEST_SLOT = 16_384  # elements: a tile holds whole slots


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
    tokens, width = k.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, width)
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
        WriteTiling(tiles * most, most),
        vary={"rows": [n * most for n in (1, 4, cores // 2, cores, 2 * cores)], "tile_rows": (1, 4, 8, 16, 32, 64)},
        fits=lambda t: t.tile_rows <= most and t.rows <= 128 * t.tile_rows,
        small=WriteTiling(8, min(most, 4)),
    )


def cache_rows(cache: torch.Tensor) -> torch.Tensor:
    """A row for each slot. Only a contiguous cache is read where it lies."""
    if cache.numel() > chip.MAX_ELEMENTS or cache.shape[2] * cache.shape[3] > WIDEST_SLOT:
        raise UnsupportedError(
            f"A paged cache holds up to {chip.MAX_ELEMENTS:,} elements, and {WIDEST_SLOT:,} in a slot, got shape "
            f"{list(cache.shape)}. Split its heads between two caches."
        )
    return cache.contiguous().flatten(2).flatten(0, 1)


def write_tokens(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    caches = cache_rows(k_cache), cache_rows(v_cache)
    tiling = choose_write_tiling(len(slots), caches[0].shape[1], k.dtype)
    write_kernel(k.contiguous().flatten(1), v.contiguous().flatten(1), *caches, slots.contiguous()[:, None], tiling)
    for cache, rows in zip((k_cache, v_cache), caches, strict=True):
        if not cache.is_contiguous():
            cache.copy_(rows.view(cache.shape))
