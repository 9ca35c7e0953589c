"""A small sample of the tests' own, so that no test has to edit the text of a shipped one."""

SPEC = """\
import torch
from torch import Tensor

from tilebook.spec import *


def infer(x: Tensor) -> Tensor:
    require_tensor("x", x)
    return x.new_empty(x.shape)


def reference(x):
    return x.softmax(-1)


def example(shape, dtype):
    return {{"x": torch.randn(shape).to(dtype)}}


CASES = [Case("matrix", (37, 50), quick=True), Case("rank_3", (2, 3, 20), quick=True)]
OPERATOR = Operator(infer=infer, reference=reference, bound=last_place, example=example, cases=CASES, {fields})
"""

KERNEL = """\
import pypto
import torch

import tilebook
from tilebook.tiles import *


@pypto.frontend.jit(runtime_options={{"run_mode": pypto.RunMode.NPU}})
def kernel(x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), tiling):
    rows, width = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    pypto.set_pass_options(vec_nbuffer_setting={{-2: 1, -1: tiling.merge}})
    for row in pypto.loop(0, rows, {step}):
        valid = [pypto.min(rows - row, tiling.rows), width]
        block = to_fp32(pypto.view(x, [tiling.rows, width], [{source_row}, 0], valid_shape=valid))
        powers = {powers}
        pypto.assemble(from_fp32(powers / pypto.sum(powers, -1, True), out.dtype), [row, 0], out)


@tunable
def choose_tiling(rows, width, dtype):
    return {space}


def launch(out, x):
    {before}
    x, out = x.contiguous().view(-1, x.shape[-1]), out.view(-1, x.shape[-1])
    kernel(x, out, choose_tiling(*x.shape, x.dtype))
    {after}


if __name__ == "__main__":
    tilebook.main(__file__)
"""

PARTS = {
    "fields": "eager=reference, flops=lambda x: 5 * x.numel()",
    "step": "tiling.rows",
    "source_row": "row",
    "powers": "pypto.exp(block - pypto.amax(block, -1, True))",
    "space": "spread_rows(rows, width, 16384)",
    "before": "pass",
    "after": "pass",
}


def write_sample(parent, name, file=None, **parts):
    """Writes parent/name, with `parts` in place of those in PARTS, and returns it."""
    assert parts.keys() <= PARTS.keys()
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spec.py").write_text(SPEC.format_map(PARTS | parts))
    (folder / (file or f"{name}.py")).write_text(KERNEL.format_map(PARTS | parts))
    return folder
