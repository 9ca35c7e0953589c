"""The gradients of y = x @ weight.T + bias. Each is one more product, of matrices that are read where they lie.

You will learn how to sum over the tokens, whose number is not known when the kernel is compiled.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import (
    CubeTiling,
    Space,
    depth_block,
    even_depth,
    split_rows,
    split_sum,
    spread_matmul,
    tunable,
    view_depth,
)

from .linear import as_stored, set_cube_tiles, view_of


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def product_kernel(
    a: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    b: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    a_transposed: bool,
    b_transposed: bool,
    most: int,
    tiling: CubeTiling,
):
    """out = a @ b. One core adds up each tile, in order, so every run gives the same bits."""
    height, width = out.shape
    depth = a.shape[0] if a_transposed else a.shape[1]
    set_cube_tiles(tiling, most, a.dtype)
    pypto.experimental.set_operation_options(combine_axis=False)

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, height, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(height - row, tiling.rows), pypto.min(width - column, tiling.columns)
            # A view's shape is fixed, so it is `most` deep. Its valid shape says how much of that is summed.
            left = view_of(a, a_transposed, [tiling.rows, most], [row, 0], [rows, depth])
            right = view_of(b, b_transposed, [most, tiling.columns], [0, column], [depth, columns])
            block = pypto.matmul(left, right, out.dtype, a_trans=a_transposed, b_trans=b_transposed)
            pypto.assemble(block, [row, column], out)


@tunable
def choose_general_tiling(rows: int, depth: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    return spread_matmul(rows, max(depth, 512), width, dtype.itemsize)  # short sums share a tiling, and so a compile


def multiply(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, over_tokens: bool = False) -> None:
    """out = a @ b. A sum over the tokens is viewed at one of a few depths, since each is a compile."""
    depth, width = b.shape
    if depth == 0 or out.numel() == 0:  # kernels take no empty tensors
        out.zero_()
        return
    block = depth_block(depth) if over_tokens else even_depth(depth)
    most = view_depth(depth, out.numel()) if over_tokens else block
    for piece, total in split_sum(out, depth, most):
        right, by_rows = as_stored(b[piece].t())
        for a_rows, out_rows in split_rows(a[:, piece], total):
            left, a_transposed = as_stored(a_rows)
            tiling = choose_general_tiling(len(a_rows), block, width, a.dtype)
            product_kernel(left, right, out_rows, a_transposed, not by_rows, most, tiling)


def launch_linear(
    grad_x: torch.Tensor | None, grad_weight: torch.Tensor | None, grad_bias: torch.Tensor | None,
    grad_out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None,
) -> None:  # fmt: skip
    width, depth = weight.shape
    tokens = x.shape[:-1].numel()
    grad_y = grad_out.reshape(tokens, width)
    if not grad_y.t().is_contiguous():
        grad_y = grad_y.contiguous()  # once, for all three
    # EDIT: the gradients.
    if grad_x is not None:
        multiply(grad_x.view(tokens, depth), grad_y, weight)
    if grad_weight is not None:
        multiply(grad_weight, grad_y.t(), x.reshape(tokens, depth), over_tokens=True)
    if grad_bias is not None:
        multiply(grad_bias[None], grad_y.new_ones(1, tokens), grad_y, over_tokens=True)


if __name__ == "__main__":
    tilebook.main(__file__)
