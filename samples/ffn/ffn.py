"""The feed-forward block: y = down(act(up(x)) * gate(x)), with an optional LayerNorm, biases and residual.

You will learn how to chain products on the cube unit, with vector work between them, in one kernel.
`up` is the projection that is activated. Llama calls that one gate_proj.
"""

from dataclasses import dataclass
from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import (
    UnsupportedError,
    chip,
    cube_depths,
    from_fp32,
    in_flight,
    on_each_row,
    split_rows,
    to_fp32,
    wait_for,
)

from .formulas import activate, fp16_scale, normalise
from .tile_sizes import Tiling, choose_tiling, live_tiles, set_tasks, tile_after_cube, tile_of_rows


@dataclass(frozen=True)
class Form:
    """Which parts the block has. Each form is compiled on its own, so an `if form...` costs nothing on the chip."""

    gate: bool
    up_bias: bool
    down_bias: bool
    gate_bias: bool
    norm: bool
    norm_bias: bool
    by_rows: bool  # the weights lie in memory as nn.Linear's do. GPT-2's lie transposed.
    inner: int
    activation: str
    residual: str
    eps: float
    alpha: float
    beta: float


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(10)})
def ffn_kernel(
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
    """Each iteration takes some tokens through the whole block. Cube and vector cores pass tiles by way of memory."""
    tokens, hidden = x.shape
    is_fp16 = x.dtype == pypto.DT_FP16
    set_tasks(tiling)
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    for row in pypto.loop(0, tokens, tiling.rows):
        valid = [pypto.min(tokens - row, tiling.rows), hidden]
        block = pypto.view(x, [tiling.rows, hidden], [row, 0], valid_shape=valid)

        # 1. Vector cores: the norm, in tiles of whole rows.
        pypto.set_vec_tile_shapes(*tile_of_rows(hidden, tiling))
        normed = block
        if form.norm:
            normed = normalise(to_fp32(block), form.eps)[0] * on_each_row(norm_weight, block)
        if form.norm_bias:
            normed = normed + on_each_row(norm_bias, block)
        operand = for_cube(normed, x.dtype)

        # 2. Cube cores: up and gate, stored in fp32. Vector cores: the activation, on each tile as it arrives.
        u = project(operand, up, form.by_rows, tiling.inner_columns, tiling)
        u = u + on_each_row(up_bias, u) if form.up_bias else to_fp32(u)
        h = activate(u, form.activation)  # EDIT: the formula.
        if form.gate:
            g = project(operand, gate, form.by_rows, tiling.inner_columns, tiling)
            g = g + on_each_row(gate_bias, g) if form.gate_bias else to_fp32(g)
            h = h * g
        if keeping:  # for the backward pass
            pypto.assemble(from_fp32(wait_for(h, u), x.dtype), [row, 0], kept_up)
            if form.gate:
                pypto.assemble(from_fp32(wait_for(h, g), x.dtype), [row, 0], kept_gate)
        if is_fp16:  # h may be past 65,504 where the result is not, so such rows are scaled down, and back in step 4
            pypto.set_vec_tile_shapes(*tile_of_rows(form.inner, tiling))
            scale = fp16_scale(h)
            h = h / scale

        # 3. Cube cores: down. If step 4 has nothing to do, as in Llama, they round the result as they store it.
        dtype = pypto.DT_FP32 if is_fp16 or form.down_bias or form.residual != "none" else out.dtype
        y = project(from_fp32(h, x.dtype), down, form.by_rows, tiling.hidden_columns, tiling, dtype)

        # 4. Vector cores: the bias and the residual.
        if is_fp16:
            y = y * scale
        if form.down_bias:
            y = y + on_each_row(down_bias, y)
        if form.residual != "none":
            y = y * form.alpha + to_fp32(block if form.residual == "input" else normed) * form.beta
        pypto.assemble(y if dtype == out.dtype else pypto.cast(y, out.dtype), [row, 0], out)


def project(
    a: pypto.Tensor, weight: pypto.Tensor, b_trans: bool, columns: int, tiling: Tiling,
    dtype: pypto.DataType = pypto.DT_FP32,
) -> pypto.Tensor:  # fmt: skip
    """a @ weight on the cube unit. The vector tiles that follow line up with the cube's, so each waits for few."""
    depths = cube_depths(tiling.rows, columns, a.shape[1], pypto.bytes_of(a.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.rows] * 2, depths, [columns] * 2)
    pypto.set_vec_tile_shapes(*tile_after_cube(columns, tiling))
    return pypto.matmul(a, weight, dtype, b_trans=b_trans)


def for_cube(block: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """The cube unit reads a view in place only if its width is a multiple of 16. A vector core copies any other."""
    if block.dtype != dtype:
        return from_fp32(block, dtype)
    return block if block.shape[1] % 16 == 0 else from_fp32(to_fp32(block), dtype)


def for_kernel(
    x: torch.Tensor, up: torch.Tensor, up_bias: torch.Tensor | None, down: torch.Tensor,
    down_bias: torch.Tensor | None, gate: torch.Tensor | None, gate_bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None, norm_bias: torch.Tensor | None,
    act_mode: str, residual_is: str, eps: float, alpha: float, beta: float,
) -> tuple[list[torch.Tensor], Form]:  # fmt: skip
    """The arguments of the spec's `infer`, as the kernel takes them: eight matrices and the form."""
    inner, hidden = up.shape
    if max(inner, hidden) > chip.MATMUL_LAST_AXIS or up.numel() > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"ffn: the cube unit takes sizes up to {chip.MATMUL_LAST_AXIS:,} and weights up to {chip.MAX_ELEMENTS:,} "
            f"elements, got {inner:,} x {hidden:,}. Split the layer."
        )
    if inner == 0:  # kernels take no empty tensors; one neuron of zeros gives the same result
        inner, up, down, gate, up_bias, gate_bias = 1, x.new_zeros(1, hidden), x.new_zeros(hidden, 1), None, None, None
    by_rows = up.is_contiguous() or not up.t().is_contiguous()
    if not by_rows:
        up, down, gate = up.t(), down.t(), None if gate is None else gate.t()

    optional = [gate, up_bias, down_bias, gate_bias, norm_weight, norm_bias]
    given = [tensor is not None for tensor in optional]
    fields: list[Any] = [*given, by_rows, inner, act_mode, residual_is, float(eps), float(alpha), float(beta)]
    # A kernel's tensors cannot be None, so the absent ones get a stand-in that is never read.
    absent = x.new_empty(1, 16)
    return [absent if t is None else torch.atleast_2d(t).contiguous() for t in (up, down, *optional)], Form(*fields)


def launch_keeping(
    out: torch.Tensor, kept_up: torch.Tensor, kept_gate: torch.Tensor, x: torch.Tensor, *parameters: Any
) -> None:
    """Runs in place of `launch` when gradients will be needed. A `kept` tensor that is empty is not wanted."""
    if out.numel() == 0:
        return
    weights, form = for_kernel(x, *parameters)
    hidden, keeping = x.shape[-1], kept_up.numel() > 0
    x = x.contiguous().view(-1, hidden)
    kept = [tensor if tensor.numel() else x.new_empty(len(x), 1) for tensor in (kept_up, kept_gate)]  # or a stand-in
    live = live_tiles(form.activation, keeping)
    for x_rows, *outputs in split_rows(x, *kept, out.view(-1, hidden)):
        tiling = choose_tiling(len(x_rows), hidden, form.inner, 2 if form.gate else 1, live, x.dtype)
        ffn_kernel(x_rows, *weights, *outputs, form, keeping, tiling)


def launch(out: torch.Tensor, x: torch.Tensor, *parameters: Any) -> None:
    launch_keeping(out, x.new_empty(0), x.new_empty(0), x, *parameters)


if __name__ == "__main__":
    tilebook.main(__file__)
