"""Cross-entropy: a row's loss is log(sum(exp(logits))) - logits[target]. No probability is ever stored.

You will learn to gather: to load elements from places that a tensor names, which are not known until the kernel runs.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    UnsupportedError,
    ceil_div,
    chip,
    merge_tiles,
    round_up,
    split_rows,
    to_fp32,
    tunable,
    wait_for,
    waves,
)

ROWS = [pypto.DYNAMIC, pypto.STATIC]
# A finite floor for a maximum: a piece that is all -inf must add exp(-inf) = 0 to the sum, not exp(-inf + inf) = NaN.
LOWEST = torch.finfo(torch.float32).min
GATHERED = 256  # rows in a block of the gather
MOST_CLASSES = 2**21  # a row's pieces are unrolled into one task
TASK_TILES = 32  # at most, unless one row has more; a longer task would risk the core's scalar stack


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def cross_entropy_kernel(
    logits: pypto.Tensor(ROWS),
    all_logits: pypto.Tensor(ROWS),  # the same memory, seen as one long column
    places: pypto.Tensor([pypto.DYNAMIC]),  # of each row's target in that column, from the start of its block
    picked: pypto.Tensor(ROWS),  # each row's logit at its target
    largests: pypto.Tensor(ROWS),  # these two are kept, and the backward pass makes the softmax again from them
    totals: pypto.Tensor(ROWS),
    tiling: Tiling,
):
    """Each logit is read once, and the target's once more. Three numbers are written for each row."""
    rows, classes = logits.shape
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    # The gather. A view loads neighbours from one offset, but index_select loads one row of its source for each index.
    # Here those rows are single logits. It reads them straight from memory, so the source may be larger than a tile.
    for row in pypto.loop(0, rows, GATHERED, name="gather", idx_name="first"):
        pypto.set_vec_tile_shapes(GATHERED, 16)
        valid = pypto.min(rows - row, GATHERED)
        source = pypto.view(all_logits, [GATHERED * classes, 1], [row * classes, 0], valid_shape=[valid * classes, 1])
        index = pypto.view(places, [GATHERED], [row], valid_shape=[valid])
        pypto.assemble(to_fp32(pypto.index_select(source, 0, index)), [row, 0], picked)

    # The sums need nothing from the gather, so the two loops run side by side.
    for row in pypto.loop(0, rows, tiling.rows, name="sums", idx_name="row"):
        pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
        pypto.set_pass_options(sg_set_scope=1)  # a row's pieces make one task, so that its sums stay in the buffer
        merge_tiles(ceil_div(tiling.rows, tiling.tile_rows))
        valid, sums = pypto.min(rows - row, tiling.rows), None
        # A vocabulary is longer than a tile, so a row goes in pieces. This Python loop is unrolled at compile time.
        for start in range(0, classes, tiling.tile_columns):
            width = min(tiling.tile_columns, classes - start)
            piece = to_fp32(pypto.view(logits, [tiling.rows, width], [row, start], valid_shape=[valid, width]))
            sums = add_piece(sums, piece, -1)  # EDIT: the formula, here and in `finish`.
        assert sums is not None
        largest, total = sums
        pypto.assemble(total, [row, 0], totals)
        pypto.assemble(wait_for(total, largest), [row, 0], largests)  # or all maxima come first, and the pieces spill


def add_piece(sums: tuple | None, piece: pypto.Tensor, axis: int) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The largest logit so far, and the sum of exp(logit - largest), which cannot overflow."""
    largest = pypto.maximum(pypto.amax(piece, axis, True), LOWEST)
    total = pypto.sum(pypto.exp(piece - largest), axis, True)
    if sums is None:
        return largest, total
    common = pypto.maximum(sums[0], largest)  # each sum was made with its own maximum, so it shrinks to fit this one
    return common, sums[1] * pypto.exp(sums[0] - common) + total * pypto.exp(largest - common)


def piece_of(classes: int, tile_elements: int) -> int:
    """The widest piece with which a tile is at least three quarters full, since each load has a fixed cost."""
    fewest = ceil_div(classes, tile_elements - 16)
    widths = [round_up(ceil_div(classes, pieces), 16) for pieces in range(fewest, fewest + 4)]
    return next((width for width in widths if tile_elements % width <= tile_elements // 4), widths[0])


@tunable
def choose_tiling(rows: int, classes: int, dtype: torch.dtype) -> Space[Tiling]:
    """A tile is one piece of a few rows. A block has as many tiles as keep all the cores busy."""
    # EDIT: the bytes that are live for each element: the piece, its maximum spread out, amax's scratch, the next load.
    elements = chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize)
    piece = piece_of(classes, elements)
    pieces, most = ceil_div(classes, piece), min(elements // piece, chip.REDUCE_TILE_ROWS)

    def tiling(tiles: int) -> Tiling:
        return Tiling(rows=most * tiles, columns=classes, tile_rows=most, tile_columns=piece, merge=1)

    def cost(tiles: int) -> float:
        blocks = ceil_div(rows, most * tiles)
        # The gathers share a batch of 128 iterations with the blocks, and can push the last few into another.
        rounds = waves(blocks) + (blocks <= 128 < blocks + ceil_div(rows, GATHERED))
        return rounds * (tiles * pieces + 1.5)  # a task costs 1.5 tiles beyond its work

    longest, third = max(TASK_TILES // pieces, 1), min(round_up(ceil_div(classes, 3), 16), piece)
    # Each size is a compile, so the usual row counts share three.
    sizes = range(1, longest + 1) if rows > 2048 else (1, ceil_div(2 * longest, 5), longest)
    return Space(
        rule=tiling(min(sizes, key=cost)),
        others=[tiling(tiles) for tiles in sorted(range(1, longest + 1), key=cost)],
        fits=lambda t: t.tile_rows <= min(elements // t.tile_columns, chip.REDUCE_TILE_ROWS),
        small=Tiling(rows=5, columns=classes, tile_rows=min(most, 2), tile_columns=third, merge=1),
    )


def classes_last(logits: torch.Tensor) -> torch.Tensor:
    return logits.movedim(min(logits.dim() - 1, 1), -1)


def finish(
    out: torch.Tensor, picked: torch.Tensor, largests: torch.Tensor, totals: torch.Tensor, target: torch.Tensor,
    classes: int, ignore_index: int, reduction: str,
) -> None:  # fmt: skip
    """What takes one number for each row is too little to be worth a step in the kernel, so PyTorch does it."""
    loss = (largests - picked + totals.log()).view(target.shape)  # EDIT: the formula.
    counted, exists = target != ignore_index, (target >= 0) & (target < classes)
    loss = torch.where(counted, torch.where(exists, loss, torch.nan), 0.0)
    out.copy_(loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.sum() / counted.sum())


def launch_keeping(
    out: torch.Tensor, largests: torch.Tensor, totals: torch.Tensor, logits: torch.Tensor, target: torch.Tensor,
    ignore_index: int, reduction: str,
) -> None:  # fmt: skip
    """The kernel takes contiguous rows of classes, so logits that lie in any other way are copied."""
    classes, picked = classes_last(logits).shape[-1], torch.empty_like(totals)
    if classes > MOST_CLASSES:
        raise UnsupportedError(f"cross_entropy takes at most {MOST_CLASSES:,} classes, not {classes:,}. Use PyTorch's.")
    if target.numel():
        matrix = classes_last(logits).contiguous().view(-1, classes)
        wanted = target.reshape(-1, 1).int().clamp(0, classes - 1)  # the chip checks no index
        for part, part_wanted, *results in split_rows(matrix, wanted, picked, largests, totals):
            tiling = choose_tiling(len(part), classes, part.dtype)
            starts = torch.arange(len(part), dtype=torch.int32, device=part.device) % GATHERED * classes
            cross_entropy_kernel(part, part.view(-1, 1), starts + part_wanted[:, 0], *results, tiling)
    finish(out, picked, largests, totals, target, classes, ignore_index, reduction)


def launch(out: torch.Tensor, logits: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: str) -> None:
    largests, totals = (logits.new_empty(target.numel(), 1, dtype=torch.float32) for _ in range(2))
    launch_keeping(out, largests, totals, logits, target, ignore_index, reduction)


if __name__ == "__main__":
    tilebook.main(__file__)
