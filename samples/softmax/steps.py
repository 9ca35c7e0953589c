"""Softmax from naive to tuned. Each step is checked as device code, and then timed by PyPTO's cost model.

python3 samples/softmax/steps.py
"""

import logging
from dataclasses import replace

import pypto
import torch

from tilebook.contract import catalog
from tilebook.hosting import host_kernels
from tilebook.runtime.estimate import estimate
from tilebook.tiles import Tiling, merge_tiles, to_fp32

ROWS, WIDTH = 2048, 2048
NAIVE = Tiling(rows=32, columns=WIDTH, tile_rows=4, tile_columns=64, merge=1)
WHOLE_ROWS = replace(NAIVE, tile_columns=WIDTH)
LARGEST = replace(WHOLE_ROWS, tile_rows=8)
MERGED = replace(LARGEST, rows=43, merge=6)
STEPS = [  # each has a name, a tiling, load_once and combine
    ("naive: 32 rows an iteration, in tiles of 4 x 64", NAIVE, False, False),
    ("whole rows in a tile: 4 x 2048", WHOLE_ROWS, False, False),
    ("the largest tile that fits: 8 x 2048", LARGEST, False, False),
    ("one task for each core: 43 rows, 6 tiles merged", MERGED, False, False),
    ("each tile loaded once", MERGED, True, False),
    ("combine_axis", MERGED, True, True),
]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def softmax_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    tiling: Tiling,
    load_once: bool,
    combine: bool,
):
    """The kernel of softmax.py for fp32, with a switch for each of its last two steps."""
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=combine)
    for row in pypto.loop(0, rows, tiling.rows):
        pypto.set_pass_options(sg_set_scope=1)
        shape, valid = [tiling.rows, width], [pypto.min(rows - row, tiling.rows), width]
        block = pypto.view(x, shape, [row, 0], valid_shape=valid)
        block = to_fp32(block) if load_once else block
        largest = pypto.amax(block, -1, True)
        powers = pypto.exp(block - (pypto.expand_clone(largest, shape, valid_shape=valid) if combine else largest))
        pypto.assemble(powers / pypto.sum(powers, -1, True), [row, 0], out)


def report(name: str, *settings: object) -> None:
    x, y = 3 * torch.randn(ROWS, WIDTH), torch.full((ROWS, WIDTH), torch.nan)
    with host_kernels("sim"):
        softmax_kernel(x, y, *settings)
    torch.testing.assert_close(y.double(), x.double().softmax(-1), rtol=2e-5, atol=0)

    found = estimate(catalog.shipped("softmax"), (x, -1), kernel=lambda out, x, dim: softmax_kernel(x, out, *settings))
    cycles, tasks = found.modelled.cycles, found.modelled.tasks
    print(f"PASS {cycles:10,} cycles {tasks:6,} tasks {found.microseconds:7.1f} µs  {name}", flush=True)


if __name__ == "__main__":
    logging.root.setLevel(logging.WARNING)  # importing pypto turned on DEBUG
    torch.manual_seed(0)
    for step in STEPS:
        report(*step)
