"""A linear layer with a weight for each group of rows. Only the chip knows where the groups end.

You will learn how a loop takes its bounds from a tensor.
"""

from typing import TypeAlias

import pypto
import torch

from tilebook.tiles import CubeTiling, cube_depths, round_up, split_rows

from .stacks import Stack, groups_in_a_launch, stacked
from .tile_sizes import choose_grouped_tiling

Index: TypeAlias = int | pypto.SymbolicScalar


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def grouped_kernel(  # tilebook: ignore[unwritten]
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    ends: pypto.Tensor([pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    rest: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # `out` again, for the rows that are in no group
    first: int,  # the groups whose weights this launch has
    last: int,
    stack: Stack,
    tiling: CubeTiling,
):
    """If two loops wrote one parameter, PyPTO 9.1 would make each group wait for the one whose rows are next to its."""
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})
    pypto.experimental.set_operation_options(combine_axis=False)
    multiply_groups(x, weight, ends, out, range(first, last), stack, tiling)
    if last == ends.shape[0]:
        zero_rows(rest, rows_of(ends, last - 1, x.shape[0])[1])


def multiply_groups(
    x: pypto.Tensor, weight: pypto.Tensor, ends: pypto.Tensor, out: pypto.Tensor, groups: range, stack: Stack,
    tiling: CubeTiling,
) -> None:  # fmt: skip
    """The two loops of `linear`, inside one over the groups. An empty group's weight is never read."""
    tokens, width = out.shape
    for group in pypto.loop(len(groups), name="groups", idx_name="group", submit_before_loop=True):
        start, end = rows_of(ends, groups.start + group, tokens)
        for column in pypto.loop(0, width, tiling.columns, name="columns", idx_name="column"):
            for row in pypto.loop(start, end, tiling.rows, name="product", idx_name="row"):
                valid = [pypto.min(end - row, tiling.rows), pypto.min(width - column, tiling.columns)]
                y = project(x, weight, stack, group, [row, column], valid, out.dtype, tiling)
                pypto.assemble(y, [row, column], out)  # tilebook: ignore[unwritten]


def rows_of(ends: pypto.Tensor, group: Index, tokens: Index) -> tuple[Index, Index]:
    """Where a group starts and ends. Nobody has checked `ends` on a device, so both are kept inside the tensor."""
    start = ends[pypto.max(group - 1, 0)] * pypto.min(group, 1)  # an element of an int32 tensor is a scalar
    start = pypto.min(pypto.max(start, 0), tokens)
    return start, pypto.min(pypto.max(ends[group], start), tokens)


def project(
    x: pypto.Tensor, weight: pypto.Tensor, stack: Stack, group: Index, at: list[Index], valid: list[Index],
    dtype: pypto.DataType, tiling: CubeTiling,
) -> pypto.Tensor:  # fmt: skip
    """The block of x @ weight[group].T that starts `at` a row and a column, and has that `valid` shape."""
    (row, column), (rows, columns), depth = at, valid, x.shape[1]
    padded, top = round_up(depth, 16), group * stack.pitch  # the cube unit reads a view in squares of 16
    depths = cube_depths(tiling.tile_rows, tiling.tile_columns, padded, pypto.bytes_of(x.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.tile_rows] * 2, depths, [tiling.tile_columns] * 2)
    left = pypto.view(x, [tiling.rows, padded], [row, 0], valid_shape=[rows, depth])
    if stack.transposed:
        right = pypto.view(weight, [padded, tiling.columns], [top, column], valid_shape=[depth, columns])
    else:
        right = pypto.view(weight, [tiling.columns, padded], [top + column, 0], valid_shape=[columns, depth])
    return pypto.matmul(left, right, dtype, b_trans=not stack.transposed)


def zero_rows(out: pypto.Tensor, start: Index) -> None:
    tokens, width = out.shape
    pypto.set_vec_tile_shapes(32, 512)
    for row in pypto.loop(start, tokens, 128, name="rest", idx_name="rest_row"):
        for column in pypto.loop(0, width, 512, name="zeros", idx_name="rest_column"):
            valid = [pypto.min(tokens - row, 128), pypto.min(width - column, 512)]
            pypto.assemble(pypto.full([128, 512], 0.0, out.dtype, valid_shape=valid), [row, column], out)


def multiply(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> None:
    """One launch, unless a tensor is past the chip's 2^31 elements."""
    if not weight.numel():  # kernels take no empty tensors
        out.zero_()
        return
    (groups, width, depth), most = weight.shape, groups_in_a_launch(weight)
    for x_rows, out_rows in split_rows(x, out):
        tiling = choose_grouped_tiling(len(x_rows), groups, depth, width, x.dtype)
        for first in range(0, groups, most):
            matrix, stack = stacked(weight[first : first + most])
            last = min(first + most, groups)
            given = x_rows.contiguous(), matrix, ends.contiguous()
            grouped_kernel(*given, out_rows, out_rows, first, last, stack, tiling)
        if len(x_rows) < len(x):
            ends = ends - len(x_rows)
