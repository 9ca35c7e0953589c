"""The gradients of the feed-forward block.

One kernel takes each block of tokens back through the layers, as far as the input. It leaves behind what went into
each layer and the gradient of what came out. A parameter's gradient is then one product of two of those.
"""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import (
    CubeTiling,
    Space,
    cube_depths,
    depth_block,
    from_fp32,
    in_flight,
    on_each_row,
    split_rows,
    split_sum,
    spread_matmul,
    to_fp32,
    tunable,
    view_depth,
    wait_for,
)

from .ffn import Form, for_cube, for_kernel, project
from .formulas import activate, fp16_scale, normalise, row_mean, slope
from .tile_sizes import Tiling, set_tasks, tile_of_rows, tilings


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(10)})
def ffn_backward_kernel(
    up: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    down: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    gate: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    norm_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    norm_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad_out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    kept_up: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    kept_gate: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_h: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),  # this and the rest are left behind for the parameters
    all_grad_u: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_grad_g: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_scaled_grad_y: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_normed: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_grad_normed: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_norm_terms: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    form: Form,
    tiling: Tiling,
):
    tokens, hidden = x.shape
    set_tasks(tiling)
    pypto.experimental.set_operation_options(combine_axis=False)

    for row in pypto.loop(0, tokens, tiling.rows):
        rows = pypto.min(tokens - row, tiling.rows)
        grad_y = pypto.view(grad_out, [tiling.rows, hidden], [row, 0], valid_shape=[rows, hidden])

        # 1. Back through down.
        pypto.set_vec_tile_shapes(*tile_of_rows(hidden, tiling))
        grad_h = project(for_cube(grad_y, x.dtype), down, not form.by_rows, tiling.inner_columns, tiling)
        grad_h = grad_h * (1.0 if form.residual == "none" else form.alpha)

        # 2. Back through the activation and the gate. h is made again from what the forward pass kept.
        u = to_fp32(pypto.view(kept_up, [tiling.rows, form.inner], [row, 0], valid_shape=[rows, form.inner]))
        grad_u = grad_h * slope(u, form.activation)  # EDIT: the formulas.
        if form.gate:
            g = to_fp32(pypto.view(kept_gate, [tiling.rows, form.inner], [row, 0], valid_shape=[rows, form.inner]))
            grad_u = grad_u * g
        h = activate(wait_for(grad_u, u), form.activation)  # one formula at a time, so that nothing spills
        if form.gate:
            grad_g = from_fp32(grad_h * h, x.dtype)
            pypto.assemble(grad_g, [row, 0], all_grad_g)
            h = h * g
        grad_u = from_fp32(grad_u, x.dtype)
        pypto.assemble(grad_u, [row, 0], all_grad_u)
        if x.dtype == pypto.DT_FP16:  # a row of h that overflows hands its scale to grad_y, which it is multiplied by
            pypto.set_vec_tile_shapes(*tile_of_rows(form.inner, tiling))
            scale = fp16_scale(h)
            h = h / scale
        pypto.assemble(from_fp32(h, x.dtype), [row, 0], all_h)

        # 3. Back through up and gate, to the normed input n.
        grad_n = project(grad_u, up, not form.by_rows, tiling.hidden_columns, tiling)
        if form.gate:
            grad_n = grad_n + project(grad_g, gate, not form.by_rows, tiling.hidden_columns, tiling)
        if x.dtype == pypto.DT_FP16:
            pypto.assemble(from_fp32(to_fp32(grad_y) * scale, x.dtype), [row, 0], all_scaled_grad_y)
        if form.residual == "normed_input":
            grad_n = grad_n + to_fp32(grad_y) * form.beta

        # 4. Back through the norm.
        if form.norm:
            pypto.set_vec_tile_shapes(*tile_of_rows(hidden, tiling))
            block = to_fp32(pypto.view(x, [tiling.rows, hidden], [row, 0], valid_shape=[rows, hidden]))
            unit, deviation = normalise(block, form.eps)
            weight = on_each_row(norm_weight, block)
            grad_normed = to_fp32(grad_n)
            grad_unit = grad_normed * weight
            grad_n = (grad_unit - row_mean(grad_unit) - unit * row_mean(grad_unit * unit)) / deviation
            normed = unit * weight + on_each_row(norm_bias, block) if form.norm_bias else unit * weight
            pypto.assemble(from_fp32(wait_for(grad_n, normed), x.dtype), [row, 0], all_normed)
            pypto.assemble(from_fp32(wait_for(grad_n, grad_normed), x.dtype), [row, 0], all_grad_normed)
            pypto.assemble(from_fp32(wait_for(grad_n, grad_normed * unit), x.dtype), [row, 0], all_norm_terms)
        if form.residual == "input":
            grad_n = grad_n + to_fp32(grad_y) * form.beta
        pypto.assemble(from_fp32(grad_n, x.dtype), [row, 0], grad_x)


@tunable
def choose_backward_tiling(tokens: int, hidden: int, inner: int, projections: int, dtype: torch.dtype) -> Space[Tiling]:
    return tilings(tokens, [(hidden, inner, 1), (inner, hidden, projections)], live=11, dtype=dtype)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def token_sum_kernel(
    a: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    b: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    most_tokens: int,
    tiling: CubeTiling,
):
    """out = a.T @ b. One core adds up each tile, in order and in fp32, so every run gives the same bits."""
    tokens, height = a.shape
    width = b.shape[1]
    depths = cube_depths(tiling.tile_rows, tiling.tile_columns, most_tokens, pypto.bytes_of(a.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.tile_rows] * 2, depths, [tiling.tile_columns] * 2)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})
    pypto.experimental.set_operation_options(combine_axis=False)

    for column in pypto.loop(0, width, tiling.columns, idx_name="column"):
        for row in pypto.loop(0, height, tiling.rows, idx_name="row"):
            rows, columns = pypto.min(height - row, tiling.rows), pypto.min(width - column, tiling.columns)
            left = pypto.view(a, [most_tokens, tiling.rows], [0, row], valid_shape=[tokens, rows])
            right = pypto.view(b, [most_tokens, tiling.columns], [0, column], valid_shape=[tokens, columns])
            pypto.assemble(pypto.matmul(left, right, out.dtype, a_trans=True), [row, column], out)


@tunable
def choose_sum_tiling(most_tokens: int, height: int, width: int, dtype: torch.dtype) -> Space[CubeTiling]:
    depth = max(depth_block(most_tokens), 512)  # short sums share a tiling, and so a compile
    return spread_matmul(height, depth, width, dtype.itemsize, rows_vary=False)


def sum_over_tokens(out: torch.Tensor | None, a: torch.Tensor | None, b: torch.Tensor, scale: float = 1.0) -> None:
    """out = scale * a.T @ b. With no `a`, that is the sum of each column of `b`."""
    if out is None or out.numel() == 0:
        return
    a = b.new_ones(len(b), 1) if a is None else a
    out, most = out.view(a.shape[1], b.shape[1]), view_depth(len(b), out.numel())
    unscaled = out if scale == 1.0 else torch.empty_like(out, dtype=torch.float32)
    tiling = choose_sum_tiling(depth_block(len(b)), *out.shape, b.dtype)
    for tokens, total in split_sum(unscaled, len(b), most):  # a view has a fixed size, so many tokens take several
        token_sum_kernel(a[tokens], b[tokens], total, most, tiling)
    if scale != 1.0:
        out.copy_(unscaled.mul_(scale))


def launch(
    grad_x: torch.Tensor | None,
    grad_up: torch.Tensor | None,
    grad_up_bias: torch.Tensor | None,
    grad_down: torch.Tensor | None,
    grad_down_bias: torch.Tensor | None,
    grad_gate: torch.Tensor | None,
    grad_gate_bias: torch.Tensor | None,
    grad_norm_weight: torch.Tensor | None,
    grad_norm_bias: torch.Tensor | None,
    grad_out: torch.Tensor,
    kept_up: torch.Tensor,
    kept_gate: torch.Tensor,
    x: torch.Tensor,
    *parameters: Any,
) -> None:
    (up, down, gate, _, _, _, norm_weight, norm_bias), form = for_kernel(x, *parameters)
    hidden, inner, is_fp16 = x.shape[-1], form.inner, x.dtype == torch.float16
    x, grad_y = x.contiguous().view(-1, hidden), grad_out.contiguous().view(-1, hidden)

    def scratch(width: int, used: bool = True) -> torch.Tensor:
        return x.new_empty(len(x), width if used else 1)

    u = kept_up.contiguous() if kept_up.numel() else x.new_zeros(len(x), 1)
    g = kept_gate.contiguous() if form.gate else u
    grad_x = scratch(hidden) if grad_x is None else grad_x.view(-1, hidden)
    h, grad_u, grad_g = scratch(inner), scratch(inner), scratch(inner, form.gate)
    scaled_grad_y = scratch(hidden, is_fp16)
    normed, grad_normed, norm_terms = (scratch(hidden, form.norm) for _ in range(3))
    for rows in split_rows(x, grad_y, u, g, grad_x, h, grad_u, grad_g, scaled_grad_y, normed, grad_normed, norm_terms):
        tiling = choose_backward_tiling(len(rows[0]), hidden, inner, 2 if form.gate else 1, x.dtype)
        ffn_backward_kernel(up, down, gate, norm_weight, norm_bias, *rows, form, tiling)

    alpha = 1.0 if form.residual == "none" else form.alpha
    sum_over_tokens(grad_up, grad_u, normed if form.norm else x)
    sum_over_tokens(grad_gate, grad_g, normed if form.norm else x)
    sum_over_tokens(grad_down, scaled_grad_y if is_fp16 else grad_y, h, alpha)
    sum_over_tokens(grad_up_bias, None, grad_u)
    sum_over_tokens(grad_gate_bias, None, grad_g)
    sum_over_tokens(grad_down_bias, None, grad_y, alpha)
    sum_over_tokens(grad_norm_weight, None, norm_terms)
    sum_over_tokens(grad_norm_bias, None, grad_normed)


if __name__ == "__main__":
    tilebook.main(__file__)
