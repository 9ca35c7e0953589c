"""A linear layer, y = x @ weight.T + bias, and below it the same layer in int8.

You will learn how the cube unit multiplies matrices, and how its tiles are set.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import (
    CubeTiling,
    Space,
    UnsupportedError,
    ceil_div,
    chip,
    cube_depths,
    from_fp32,
    in_flight,
    merge_tiles,
    on_each_row,
    round_up,
    split_rows,
    split_sum,
    spread_matmul,
    tunable,
)


def set_cube_tiles(tiling: CubeTiling, depth: int, dtype: pypto.DataType) -> None:
    """A core sums one tile of the result in fp32. It walks along the depth, with long loads and short steps."""
    rows, columns = tiling.tile_rows, tiling.tile_columns
    step, left_load, right_load = cube_depths(rows, columns, depth, pypto.bytes_of(dtype), tiling.l1_kb)
    # For each axis: how much one multiplication takes from L0, and then how much one load brings into L1.
    pypto.set_cube_tile_shapes([rows, rows], [step, left_load, right_load], [columns, columns])
    # Several tiles make one task, so that one loads while the one before it is stored.
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def linear_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    has_bias: bool,
    tiling: CubeTiling,
):
    """Each iteration makes one block of `out`, from some whole rows of `x` and some whole rows of `weight`."""
    tokens, depth = x.shape  # the depth is the axis that is summed
    width = weight.shape[0]
    padded = round_up(depth, 16)  # the cube unit reads a view in squares of 16
    set_cube_tiles(tiling, padded, x.dtype)
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    # Columns go outside, so that the cores at work together read the same weights, and find them in the cache.
    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, tokens, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(tokens - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = pypto.view(x, [tiling.rows, padded], [row, 0], valid_shape=[rows, depth])
            right = pypto.view(weight, [tiling.columns, padded], [column, 0], valid_shape=[columns, depth])
            start = pypto.view(bias, [1, tiling.columns], [0, column], valid_shape=[1, columns]) if has_bias else None
            y = product(left, right, start, depth, out.dtype, b_trans=True)  # EDIT: the formula.
            pypto.assemble(y, [row, column], out)


def product(
    a: pypto.Tensor, b: pypto.Tensor, bias: pypto.Tensor | None, depth: int, dtype: pypto.DataType, **transposes: bool
) -> pypto.Tensor:
    """The sum starts at the bias and is rounded as it is stored, so as a rule no vector core runs."""
    if bias is None:
        return pypto.matmul(a, b, dtype, **transposes)
    if a.dtype == pypto.DT_FP32 and depth % 16:  # with a bias, PyPTO 0.2.0 lets the cube unit misread such an operand
        pypto.set_vec_tile_shapes(32, 256)
        return pypto.matmul(a, b, dtype, **transposes) + bias
    return pypto.matmul(a, b, dtype, **transposes, extend_params={"bias_tensor": bias})


@tunable
def choose_tiling(tokens: int, depth: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    """Tiles that are as large and as square as they can be, and still come out even among the cores."""
    return spread_matmul(tokens, depth, width, dtype.itemsize)


def launch_linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    x, weight, out = as_operands(x, weight, out)
    # EDIT: a depth past 65,504 is summed in pieces, which is right only if nothing in the kernel follows the sum.
    for piece, total in split_sum(out, x.shape[1]):
        left, right = x[:, piece].contiguous(), within_limit(weight[:, piece]).contiguous()
        for x_rows, out_rows in split_rows(left, total):
            tiling = choose_tiling(*x_rows.shape, len(weight), x.dtype)
            linear_kernel(x_rows, right, bias_row(bias, x), out_rows, bias is not None, tiling)
        bias = None  # only the first piece has it


def as_operands(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """All three as matrices. Kernels take no empty tensors, so a layer with no inputs gets one that is zero."""
    out = out.view(-1, len(weight))
    if x.shape[-1] == 0:
        return x.new_zeros(len(out), 1), weight.new_zeros(len(weight), 1), out
    return x.reshape(len(out), -1), weight, out


def bias_row(bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    """The cube unit takes its bias in fp32. A kernel's tensors cannot be None, so an absent one gets a stand-in."""
    return x.new_empty(1, 16) if bias is None else bias.float().contiguous()[None]


def within_limit(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.numel() > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"A matrix of {matrix.numel():,} elements is past the chip's {chip.MAX_ELEMENTS:,}. Split the layer."
        )
    return matrix


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(32)})
def int8_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    x_scale: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight_scale: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    transposed: bool,
    has_bias: bool,
    tiling: CubeTiling,
):
    """The same loops. The cube unit sums exactly in int32, and the vector cores then scale what it has stored."""
    tokens, depth = x.shape
    width = out.shape[1]
    padded = round_up(depth, 32)
    set_cube_tiles(tiling, padded, x.dtype)
    pypto.experimental.set_operation_options(combine_axis=False)
    # A vector tile of 8,192 elements is as wide as a cube tile, so that it waits for that one alone.
    vector_rows = min(8192 // tiling.tile_columns // 32 * 32, tiling.tile_rows)
    pypto.set_vec_tile_shapes(vector_rows, tiling.tile_columns)
    merge_tiles(ceil_div(ceil_div(tiling.tile_rows, vector_rows) * tiling.merge, 2))  # two vector cores to a cube core

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, tokens, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(tokens - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = pypto.view(x, [tiling.rows, padded], [row, 0], valid_shape=[rows, depth])
            right = view_of(weight, transposed, [tiling.columns, padded], [column, 0], [columns, depth])
            y = pypto.cast(pypto.matmul(left, right, pypto.DT_INT32, b_trans=not transposed), pypto.DT_FP32)
            # EDIT: what follows the product. A broadcast goes along one axis, so the scales are applied in turn.
            y = y * pypto.view(x_scale, [tiling.rows, 1], [row, 0], valid_shape=[rows, 1])
            y = y * pypto.view(weight_scale, [1, tiling.columns], [0, column], valid_shape=[1, columns])
            if has_bias:
                y = y + on_each_row(pypto.view(bias, [1, tiling.columns], [0, column], valid_shape=[1, columns]), y)
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


def view_of(matrix: pypto.Tensor, transposed: bool, shape: list, offsets: list, valid: list) -> pypto.Tensor:
    """A block of a matrix, as it lies in memory. The cube unit transposes it on the way from L1, at no cost."""
    order = -1 if transposed else 1
    return pypto.view(matrix, shape[::order], offsets[::order], valid_shape=valid[::order])


def as_stored(matrix: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The matrix, or else its transpose and True. It is copied only if the cube unit can read neither in place."""
    within_limit(matrix)
    if not matrix.is_contiguous() and matrix.t().is_contiguous() and len(matrix) <= chip.MATMUL_LAST_AXIS:
        return matrix.t(), True
    return matrix.contiguous(), False


@tunable
def choose_int8_tiling(tokens: int, depth: int, width: int) -> Space[CubeTiling]:
    return spread_matmul(tokens, depth, width, 1)


def launch_quant_linear(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, x_scale: torch.Tensor, weight_scale: torch.Tensor,
    bias: torch.Tensor | None, out_dtype: torch.dtype,
) -> None:  # fmt: skip
    x, weight, out = as_operands(x, weight, out)
    width, depth = weight.shape
    if depth > chip.MATMUL_DEPTH:
        raise UnsupportedError(
            f"quant_linear: the cube unit sums up to {chip.MATMUL_DEPTH:,} inputs, got {depth:,}. Split the layer."
        )
    stored, transposed = as_stored(weight)
    scales = weight_scale.contiguous()[None]
    biases = scales if bias is None else bias.contiguous()[None]  # or a stand-in
    for x_rows, row_scales, out_rows in split_rows(x.contiguous(), x_scale.contiguous().view(-1, 1), out):
        tiling = choose_int8_tiling(len(x_rows), depth, width)
        int8_kernel(x_rows, stored, row_scales, scales, biases, out_rows, transposed, bias is not None, tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
