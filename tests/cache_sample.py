"""A user's sample that writes in place to part of a tensor: twice x goes into the first rows of a cache."""

SPEC = """\
import torch
from torch import Tensor

from tilebook.spec import *


def infer(x: Tensor, cache: Tensor) -> None:
    require_like("cache", cache, x)


def example(shape, dtype, pages=2):
    return {"x": torch.randn(shape).to(dtype), "cache": torch.randn(pages * shape[0], shape[1]).to(dtype)}


OPERATOR = Operator(
    infer=infer, reference=lambda x, cache: torch.cat([2 * x, cache[len(x):]]), bound=exact, example=example,
    changes=["cache"], least_bytes=lambda x, cache: 2 * x.nbytes, cases=[Case("matrix", (24, 64), cann_us=12.5)],
)
"""

KERNEL = """\
import pypto

from tilebook.tiles import *

MATRIX = [pypto.DYNAMIC, pypto.STATIC]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def kernel(x: pypto.Tensor(MATRIX), cache: pypto.Tensor(MATRIX), tiling):
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.rows, width)
    for row in pypto.loop(0, rows, tiling.rows):
        block = pypto.view(x, [tiling.rows, width], [row, 0], valid_shape=[pypto.min(rows - row, tiling.rows), width])
        pypto.assemble(block * 2.0, [row, 0], cache)


@tunable(dynamic=2)
def choose_tiling(rows, slots, width):
    return Space(Tiling(16, width, 16, width, 1), vary={"rows": (8, 16)})


def launch(x, cache):
    dense = cache.contiguous()
    kernel(x.contiguous(), dense, choose_tiling(len(x), *cache.shape))
    if dense is not cache:
        cache.copy_(dense)
"""


def write_cache(folder):
    folder.mkdir(parents=True)
    (folder / "spec.py").write_text(SPEC)
    (folder / f"{folder.name}.py").write_text(KERNEL)
    return folder
