"""The product of any two matrices: either may be transposed in memory, and the sum may be too long for one launch.

The gradients use it, and so does a layer whose tensors are not laid out as nn.Linear's are.
"""

from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import (
    CubeTiling,
    Space,
    UnsupportedError,
    ceil_div,
    chip,
    cube_depths,
    from_fp32,
    merge_tiles,
    round_up,
    split_rows,
    spread_matmul,
    tunable,
)


@dataclass(frozen=True)
class Form:
    depth: int  # the most that this launch sums
    a_transposed: bool
    b_transposed: bool
    start: str  # what the sum starts at: "zero", a "bias" for every row, or the "total" of earlier launches


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": 120})
def general_kernel(
    a: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    b: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    start: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    form: Form,
    tiling: CubeTiling,
):
    height, width = out.shape
    depth = a.shape[0] if form.a_transposed else a.shape[1]
    depths = cube_depths(tiling.tile_rows, tiling.tile_columns, form.depth, pypto.bytes_of(a.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.tile_rows] * 2, depths, [tiling.tile_columns] * 2)
    pypto.set_vec_tile_shapes(16, tiling.tile_columns)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(tiling.tile_rows // 16)

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, height, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(height - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = view_of(a, form.a_transposed, [tiling.rows, form.depth], [row, 0], [rows, depth])
            right = view_of(b, form.b_transposed, [form.depth, tiling.columns], [0, column], [depth, columns])
            options = {"a_trans": form.a_transposed, "b_trans": form.b_transposed}
            if form.start == "total":
                total = pypto.view(start, [tiling.rows, tiling.columns], [row, column], valid_shape=[rows, columns])
                y = from_fp32(total + pypto.matmul(left, right, pypto.DT_FP32, **options), out.dtype)
            elif form.start == "bias":
                bias = pypto.view(start, [1, tiling.columns], [0, column], valid_shape=[1, columns])
                y = pypto.matmul(left, right, out.dtype, extend_params={"bias_tensor": bias}, **options)
            else:
                y = pypto.matmul(left, right, out.dtype, **options)
            pypto.assemble(y, [row, column], out)


def view_of(matrix: pypto.Tensor, transposed: bool, shape: list, offsets: list, valid: list) -> pypto.Tensor:
    """A block of a matrix, as it lies in memory. The cube unit transposes it on the way from L1, at no cost."""
    order = -1 if transposed else 1
    return pypto.view(matrix, shape[::order], offsets[::order], valid_shape=valid[::order])


@tunable
def choose_general_tiling(rows: int, depth: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    return spread_matmul(rows, depth, width, dtype.itemsize)


def multiply(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, block: int | None = None
) -> None:
    """out = a @ b + bias. Each launch sums a `block` of the depth, and adds it to the total so far in fp32."""
    depth, width = b.shape
    if depth == 0 or out.numel() == 0:  # kernels take no empty tensors
        out[:] = 0 if bias is None else bias
        return
    block = block or round_up(ceil_div(depth, ceil_div(depth, chip.MATMUL_DEPTH)), 16)
    for a_rows, out_rows in split_rows(a, out):
        tiling = choose_general_tiling(len(a_rows), block, width, a.dtype)
        kind, start = ("zero", a.new_empty(1, 16)) if bias is None else ("bias", bias.float().contiguous()[None])
        for first in range(0, depth, block):
            left, a_transposed = as_stored(a_rows[:, first : first + block])
            right, b_by_rows = as_stored(b[first : first + block].t())
            total = out_rows if first + block >= depth else out.new_empty(out_rows.shape, dtype=torch.float32)
            general_kernel(left, right, start, total, Form(block, a_transposed, not b_by_rows, kind), tiling)
            kind, start = "total", total


def as_stored(matrix: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The matrix, or else its transpose and True. It is copied only if the cube unit can read neither in place."""
    if matrix.numel() > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"A matrix of {matrix.numel():,} elements is past the chip's {chip.MAX_ELEMENTS:,}. Split the layer."
        )
    if not matrix.is_contiguous() and matrix.t().is_contiguous() and len(matrix) <= chip.MATMUL_LAST_AXIS:
        return matrix.t(), True
    return matrix.contiguous(), False
