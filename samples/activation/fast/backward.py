"""The activations' gradients with no copy of rows that have even gaps between them, as a packed tensor's halves do."""

import pypto
from torch import Tensor

from tilebook.tiles import Tiling, as_matrices, from_fp32, merge_tiles, to_fp32

from .. import activation_backward as plain
from .forward import lie_alike


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def rows_backward_kernel(
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # this and grad_up are not used unless `gated`
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    starts: tuple,  # the columns at which the rows of grad, x and up start
    formula: str,
    gated: bool,
    tiling: Tiling,
):
    rows, columns = grad_x.shape
    shape = [tiling.rows, tiling.columns]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            pypto.set_pass_options(sg_set_scope=1)
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            upstream = to_fp32(pypto.view(grad, shape, [row, starts[0] + column], valid_shape=valid))
            block = to_fp32(pypto.view(x, shape, [row, starts[1] + column], valid_shape=valid))
            y, slope = plain.SLOPES[formula].compute(block)
            if gated:
                pypto.assemble(from_fp32(y * upstream, x.dtype), [row, column], grad_up)
                slope = slope * to_fp32(pypto.view(up, shape, [row, starts[2] + column], valid_shape=valid))
            pypto.assemble(from_fp32(slope * upstream, x.dtype), [row, column], grad_x)


def tiling_for(matrix: Tensor, formula: str, gated: bool) -> Tiling:
    rows, width = matrix.shape
    return plain.choose_tiling(rows * width, width if rows > 1 else 0, formula, gated, matrix.dtype)


def run(formula: str, grad_x: Tensor, grad_out: Tensor, x: Tensor) -> None:
    if lie_alike(grad_x, grad_out, x):
        return plain.run(formula, grad_x, grad_out, x)
    for (result, grad, rows), starts in as_matrices(grad_x, grad_out, x):
        tiling = tiling_for(result, formula, gated=False)
        rows_backward_kernel(grad, rows, rows, result, rows, starts[1:], formula, False, tiling)


def run_gated(formula: str, grad_gate: Tensor | None, grad_up: Tensor | None, *inputs: Tensor) -> None:
    for both in plain.in_one_layout(grad_gate, grad_up):
        if lie_alike(*both, *inputs):
            plain.run_gated(formula, *both, *inputs)
        else:
            for (for_gate, for_up, *matrices), starts in as_matrices(*both, *inputs):
                tiling = tiling_for(for_gate, formula, gated=True)
                rows_backward_kernel(*matrices, for_gate, for_up, starts[2:], formula, True, tiling)


def launch_silu(grad_x: Tensor, grad_out: Tensor, x: Tensor) -> None:
    run("silu", grad_x, grad_out, x)


def launch_gelu(grad_x: Tensor, grad_out: Tensor, x: Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu", grad_x, grad_out, x)


def launch_swiglu(grad_gate: Tensor | None, grad_up: Tensor | None, grad_out: Tensor, gate: Tensor, up: Tensor) -> None:
    run_gated("silu", grad_gate, grad_up, grad_out, gate, up)


def launch_geglu(
    grad_gate: Tensor | None, grad_up: Tensor | None, grad_out: Tensor, gate: Tensor, up: Tensor, approximate: str
) -> None:
    run_gated("gelu_tanh" if approximate == "tanh" else "gelu", grad_gate, grad_up, grad_out, gate, up)
