"""The block with any of its parts: LayerNorm, biases, a gate, a residual, fp16's guard, and what a backward keeps."""

import pypto
import torch

from tilebook.tiles import cube_depths, from_fp32, merge_tiles, not_before, on_each_row, split_rows, to_fp32

from .ffn_arguments import Form
from .ffn_formulas import activate, fp16_scale, normalise
from .ffn_tiling import Tiling, choose_tiling, live_tiles, tile_after_cube, tile_of_rows


# EDIT: the formula, for every form that ffn.py's kernel does not take.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def any_form_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    up: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    down: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    gate: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    up_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    down_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    gate_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    norm_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    norm_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    kept_up: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    kept_gate: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    form: Form,
    keeping: bool,
    tiling: Tiling,
):
    tokens, hidden = x.shape
    pypto.set_pass_options(cube_nbuffer_setting={0: tiling.merge, -1: 1}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(tiling.vector_merge)

    for row in pypto.loop(0, tokens, tiling.rows):
        valid = [pypto.min(tokens - row, tiling.rows), hidden]
        block = pypto.view(x, [tiling.rows, hidden], [row, 0], valid_shape=valid)
        pypto.set_vec_tile_shapes(*tile_of_rows(hidden, tiling))
        normed = block
        if form.norm:
            normed = normalise(to_fp32(block), form.eps)[0] * on_each_row(norm_weight, block)
        if form.norm_bias:
            normed = normed + on_each_row(norm_bias, block)
        operand = for_cube(normed, x.dtype)

        u = project(operand, up, form.by_rows, tiling.inner_columns, tiling)
        u = u + on_each_row(up_bias, u) if form.up_bias else to_fp32(u)
        h = activate(u, form.activation)
        if form.gate:
            g = project(operand, gate, form.by_rows, tiling.inner_columns, tiling)
            g = g + on_each_row(gate_bias, g) if form.gate_bias else to_fp32(g)
            h = h * g
        if keeping:  # for the backward pass
            pypto.assemble(from_fp32(not_before(h, u), x.dtype), [row, 0], kept_up)
            if form.gate:
                pypto.assemble(from_fp32(not_before(h, g), x.dtype), [row, 0], kept_gate)
        if x.dtype == pypto.DT_FP16:  # h may be past 65,504 where the result is not, so such rows are scaled down
            pypto.set_vec_tile_shapes(*tile_of_rows(form.inner, tiling))
            scale = fp16_scale(h)
            h = h / scale

        y = project(from_fp32(h, x.dtype), down, form.by_rows, tiling.hidden_columns, tiling)
        if x.dtype == pypto.DT_FP16:
            y = y * scale
        if form.down_bias:
            y = y + on_each_row(down_bias, y)
        if form.residual != "none":
            y = y * form.alpha + to_fp32(block if form.residual == "input" else normed) * form.beta
        pypto.assemble(from_fp32(y, out.dtype), [row, 0], out)


def project(a: pypto.Tensor, weight: pypto.Tensor, b_trans: bool, columns: int, tiling: Tiling) -> pypto.Tensor:
    """a @ weight, summed in fp32 on the cube unit. The vector tiles that follow line up with the cube's."""
    depths = cube_depths(tiling.rows, columns, a.shape[1], pypto.bytes_of(a.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.rows] * 2, depths, [columns] * 2)
    pypto.set_vec_tile_shapes(*tile_after_cube(columns, tiling))
    return pypto.matmul(a, weight, pypto.DT_FP32, b_trans=b_trans)


def for_cube(block: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """The cube unit reads a view in place only if its width is a multiple of 16. A vector core copies any other."""
    if block.dtype != dtype:
        return from_fp32(block, dtype)
    return block if block.shape[1] % 16 == 0 else from_fp32(to_fp32(block), dtype)


def any_form(
    out: torch.Tensor, kept: list[torch.Tensor], x: torch.Tensor, weights: list[torch.Tensor], form: Form
) -> None:
    """Fills the two `kept` tensors too, unless they are empty."""
    hidden, keeping = x.shape[-1], kept[0].numel() > 0
    tokens = x.contiguous().view(-1, hidden)
    kept = [tensor if tensor.numel() else x.new_empty(len(tokens), 1) for tensor in kept]  # or a stand-in
    live = live_tiles(form.activation, keeping)
    for x_rows, *outputs in split_rows(tokens, *kept, out.view(-1, hidden)):
        tiling = choose_tiling(len(x_rows), hidden, form.inner, 2 if form.gate else 1, live, x.dtype)
        any_form_kernel(x_rows, *weights, *outputs, form, keeping, tiling)
