"""Contiguous logits of [batch, classes, ...] with no copy. Each example is a matrix with a row for each class."""

import pypto
import torch

from tilebook.tiles import Space, Tiling, ceil_div, chip, merge_tiles, to_fp32, tunable, wait_for

from .. import cross_entropy as plain

MATRIX = [pypto.DYNAMIC, pypto.DYNAMIC]  # a column for each position, such as a pixel
NARROWEST = 32  # of a tile, and of the inputs that come here: shorter runs of memory load more slowly than a copy
MOST_CLASSES = 8192  # they are unrolled into one task


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def down_columns_kernel(
    logits: pypto.Tensor(MATRIX),
    largests: pypto.Tensor(MATRIX),  # these two have a row for each example
    totals: pypto.Tensor(MATRIX),
    tiling: Tiling,
):
    (examples, positions), classes, width = totals.shape, tiling.rows, tiling.columns
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for example in pypto.loop(examples, name="examples", idx_name="example"):
        for column in pypto.loop(0, positions, width, name="columns", idx_name="column"):
            pypto.set_pass_options(sg_set_scope=1)
            at, valid, sums = [example, column], pypto.min(positions - column, width), None
            for start in range(0, classes, tiling.tile_rows):
                height, corner = min(tiling.tile_rows, classes - start), [example * classes + start, column]
                piece = to_fp32(pypto.view(logits, [height, width], corner, valid_shape=[height, valid]))
                sums = plain.add_piece(sums, piece, 0)  # EDIT: the formula.
            assert sums is not None
            largest, total = sums
            pypto.assemble(total, at, totals)
            pypto.assemble(wait_for(total, largest), at, largests)


def down_columns(classes: int, tile_elements: int) -> Space[Tiling]:
    """A block has all the classes. The other sizes have no say, so they never cost a compile."""
    pieces = ceil_div(classes, min(tile_elements // NARROWEST, chip.REDUCE_TILE_ROWS))
    height = ceil_div(classes, pieces)
    width = min(tile_elements // height // 16 * 16, 512)

    def tiling(across: int) -> Tiling:
        return Tiling(rows=classes, columns=width * across, tile_rows=height, tile_columns=width, merge=across)

    return Space(
        rule=tiling(ceil_div(6, pieces)),
        others=[tiling(across) for across in (1, 2, 4, 8, 16) if across * pieces <= plain.TASK_TILES],
        fits=lambda t: t.rows == classes and t.tile_rows * t.tile_columns <= tile_elements,
    )


@tunable(dynamic=0)
def choose_column_tiling(classes: int, dtype: torch.dtype) -> Space[Tiling]:
    # The bytes that are live for each element: the piece, its maximum spread out, two steps, and the next load.
    return down_columns(classes, chip.UB_SAFE_BYTES // (4 * 4 + dtype.itemsize))


def goes_down_columns(logits: torch.Tensor) -> bool:
    is_dense = logits.dim() > 2 and logits.is_contiguous() and 0 < logits.numel() <= chip.MAX_ELEMENTS
    return is_dense and 1 < logits.shape[1] <= MOST_CLASSES and logits.shape[2:].numel() >= NARROWEST


def launch_keeping(
    out: torch.Tensor, largests: torch.Tensor, totals: torch.Tensor, logits: torch.Tensor, target: torch.Tensor,
    ignore_index: int, reduction: str,
) -> None:  # fmt: skip
    if not goes_down_columns(logits):
        return plain.launch_keeping(out, largests, totals, logits, target, ignore_index, reduction)
    examples, classes = logits.shape[:2]
    rows = (each.view(examples, -1) for each in (largests, totals))
    down_columns_kernel(logits.view(examples * classes, -1), *rows, choose_column_tiling(classes, logits.dtype))
    picked = logits.gather(1, target.long().clamp(0, classes - 1)[:, None]).float().reshape(-1, 1)
    plain.finish(out, picked, largests, totals, target, classes, ignore_index, reduction)


def launch(out: torch.Tensor, logits: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: str) -> None:
    largests, totals = (logits.new_empty(target.numel(), 1, dtype=torch.float32) for _ in range(2))
    launch_keeping(out, largests, totals, logits, target, ignore_index, reduction)
