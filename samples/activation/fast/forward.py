"""The activations with a shorter GELU in 16 bits, and no copy of rows that have even gaps between them.

Such are the halves of a packed tensor: gate, up = both.chunk(2, -1). The kernel gets `both`, and each one's start.
"""

import pypto
import torch
from torch import Tensor

from tilebook.tiles import Space, Tiling, as_matrices, from_fp32, merge_tiles, spread_elements, to_fp32, tunable

from .. import activation as plain
from .short_gelu import gelu_bf16, gelu_fp16

FORMULAS = plain.FORMULAS | {
    "gelu_bf16": plain.Formula(gelu_bf16, live_tiles=3),
    "gelu_fp16": plain.Formula(gelu_fp16, live_tiles=3),
}


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rows_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # not read unless `gated`
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    starts: tuple,  # the columns at which the rows of x and up start
    formula: str,
    gated: bool,
    tiling: Tiling,
):
    rows, columns = out.shape
    shape = [tiling.rows, tiling.columns]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            pypto.set_pass_options(sg_set_scope=1)
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            y = FORMULAS[formula].compute(to_fp32(pypto.view(x, shape, [row, starts[0] + column], valid_shape=valid)))
            if gated:
                y = y * to_fp32(pypto.view(up, shape, [row, starts[1] + column], valid_shape=valid))
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


@tunable
def choose_tiling(size: int, width: int, formula: str, gated: bool, dtype: torch.dtype) -> Space[Tiling]:
    """One long row has `width` 0."""
    example = plain.example_tiling(size)
    return spread_elements(size, width, plain.tile_elements(FORMULAS[formula], gated, dtype), example)


def run(formula: str, out: Tensor, *inputs: Tensor) -> None:
    gated = len(inputs) == 2
    for (out_rows, *matrices), (_, *starts) in as_matrices(out, *inputs):
        rows, width = out_rows.shape
        tiling = choose_tiling(rows * width, width if rows > 1 else 0, formula, gated, out.dtype)
        rows_kernel(matrices[0], matrices[-1], out_rows, tuple(starts), formula, gated, tiling)


def lie_alike(out: Tensor, *inputs: Tensor) -> bool:
    """Whether the plain kernel would copy nothing."""
    return all(each.stride() == out.stride() for each in inputs)


def gelu_form(approximate: str, dtype: torch.dtype) -> str:
    if approximate == "tanh":
        return "gelu_tanh"
    return {torch.bfloat16: "gelu_bf16", torch.float16: "gelu_fp16"}.get(dtype, "gelu_fp32")


def launch_silu(out: Tensor, x: Tensor) -> None:
    if lie_alike(out, x):
        return plain.launch_silu(out, x)
    run("silu", out, x)


def launch_gelu(out: Tensor, x: Tensor, approximate: str) -> None:
    formula = gelu_form(approximate, out.dtype)
    if lie_alike(out, x) and formula in plain.FORMULAS:
        return plain.launch_gelu(out, x, approximate)
    run(formula, out, x)


def launch_swiglu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    if lie_alike(out, gate, up):
        return plain.launch_swiglu(out, gate, up)
    run("silu", out, gate, up)


def launch_geglu(out: Tensor, gate: Tensor, up: Tensor, approximate: str) -> None:
    formula = gelu_form(approximate, out.dtype)
    if lie_alike(out, gate, up) and formula in plain.FORMULAS:
        return plain.launch_geglu(out, gate, up, approximate)
    run(formula, out, gate, up)
