"""Prints the cycles and the estimate of each step in samples/softmax/README.md, from naive to tuned."""

import logging

import pypto
import torch

from tilebook.contract import catalog
from tilebook.runtime.estimate import estimate
from tilebook.tiles import Tiling, merge_tiles, to_fp32

ROWS, WIDTH = 2048, 2048
STEPS = [
    ("naive: 32 rows an iteration, in tiles of 4 x 64", Tiling(32, WIDTH, 4, 64, 1), False, False),
    ("whole rows in a tile: 4 x 2048", Tiling(32, WIDTH, 4, WIDTH, 1), False, False),
    ("the largest tile that fits: 8 x 2048", Tiling(32, WIDTH, 8, WIDTH, 1), False, False),
    ("one task for each core: 43 rows, 6 tiles merged", Tiling(43, WIDTH, 8, WIDTH, 6), False, False),
    ("each tile loaded once", Tiling(43, WIDTH, 8, WIDTH, 6), True, False),
    ("combine_axis", Tiling(43, WIDTH, 8, WIDTH, 6), True, True),
]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    tiling: Tiling,
    load_once: bool,
    combine: bool,
):
    pypto.experimental.set_operation_options(combine_axis=combine)
    merge_tiles(tiling.merge)
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    for row in pypto.loop(0, x.shape[0], tiling.rows):
        shape, valid = [tiling.rows, WIDTH], [pypto.min(x.shape[0] - row, tiling.rows), WIDTH]
        block = pypto.view(x, shape, [row, 0], valid_shape=valid)
        block = to_fp32(block) if load_once else block
        largest = pypto.amax(block, -1, True)
        powers = pypto.exp(block - (pypto.expand_clone(largest, shape, valid_shape=valid) if combine else largest))
        pypto.assemble(powers / pypto.sum(powers, -1, True), [row, 0], out)


def report(name: str, *settings: object) -> None:
    arguments = torch.zeros(ROWS, WIDTH), -1
    found = estimate(catalog.shipped("softmax"), arguments, kernel=lambda out, x, dim: softmax(x, out, *settings))
    cycles, tasks = found.modelled.cycles, found.modelled.tasks
    print(f"{cycles:10,} cycles {tasks:6,} tasks {found.microseconds:7.1f} µs  {name}", flush=True)


if __name__ == "__main__":
    logging.root.setLevel(logging.WARNING)  # importing pypto turned on DEBUG
    for step in STEPS:
        report(*step)
