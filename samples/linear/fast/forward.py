"""linear with no copy of a matrix that lies transposed in memory, as GPT-2's weights do."""

import pypto
import torch

from tilebook.tiles import CubeTiling, chip, round_up, split_rows

from .. import linear as plain
from ..linear_backward import choose_general_tiling


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def transposed_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    x_transposed: bool,
    weight_transposed: bool,
    has_bias: bool,
    tiling: CubeTiling,
):
    tokens, width = out.shape
    depth = weight.shape[0] if weight_transposed else weight.shape[1]
    padded = round_up(depth, 16)
    plain.set_cube_tiles(tiling, padded, x.dtype)
    pypto.experimental.set_operation_options(combine_axis=False)

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, tokens, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(tokens - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = plain.view_of(x, x_transposed, [tiling.rows, padded], [row, 0], [rows, depth])
            right = plain.view_of(weight, weight_transposed, [tiling.columns, padded], [column, 0], [columns, depth])
            start = pypto.view(bias, [1, tiling.columns], [0, column], valid_shape=[1, columns]) if has_bias else None
            # EDIT: the formula, as in linear.py.
            y = plain.product(left, right, start, depth, out.dtype, a_trans=x_transposed, b_trans=not weight_transposed)
            pypto.assemble(y, [row, column], out)


def launch_linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    x, weight, out = plain.as_operands(x, weight, out)
    width, depth = weight.shape
    if depth > chip.MATMUL_DEPTH or not any(m.t().is_contiguous() and not m.is_contiguous() for m in (x, weight)):
        return plain.launch_linear(out, x, weight, bias)
    right, weight_transposed = plain.as_stored(weight)
    for x_rows, out_rows in split_rows(x, out):
        left, x_transposed = plain.as_stored(x_rows)
        tiling = choose_general_tiling(len(x_rows), round_up(depth, 16), width, x.dtype)
        transposed_kernel(
            left, right, plain.bias_row(bias, x), out_rows, x_transposed, weight_transposed, bias is not None, tiling
        )
