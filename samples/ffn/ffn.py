"""The feed-forward block: y = down(act(up(x)) * gate(x)).

`up` is the projection that is activated. Llama calls that one gate_proj. This kernel is the block as Llama has it.
ffn_any_form.py adds a LayerNorm, biases and a residual to the same loop.
"""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import cube_depths, from_fp32, merge_tiles, split_rows, to_fp32

from .ffn_any_form import any_form
from .ffn_arguments import for_kernel
from .ffn_formulas import activate
from .ffn_tiling import Tiling, choose_tiling, live_tiles, tile_after_cube


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def ffn_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    up: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    down: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    gate: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    activation: str,
    tiling: Tiling,
):
    tokens, hidden = x.shape
    # Cube tiles in one task. The keys count the kinds of task in order: up and gate are the first, and -1 is any other.
    pypto.set_pass_options(cube_nbuffer_setting={0: tiling.merge, -1: 1}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(tiling.vector_merge)

    for row in pypto.loop(0, tokens, tiling.rows):
        valid = [pypto.min(tokens - row, tiling.rows), hidden]
        block = pypto.view(x, [tiling.rows, hidden], [row, 0], valid_shape=valid)

        # The cube cores store both products in fp32.
        set_cube_tiles(block, tiling.inner_columns, tiling)
        u = pypto.matmul(block, up, pypto.DT_FP32, b_trans=True)
        g = pypto.matmul(block, gate, pypto.DT_FP32, b_trans=True)

        # The vector cores load each once, in tiles that line up with the cube's, and store h in the input's dtype.
        pypto.set_vec_tile_shapes(*tile_after_cube(tiling.inner_columns, tiling))
        h = from_fp32(activate(to_fp32(u), activation) * g, x.dtype)  # EDIT: the formula.

        # The cube cores round the last product as they store it.
        set_cube_tiles(h, tiling.hidden_columns, tiling)
        pypto.assemble(pypto.matmul(h, down, out.dtype, b_trans=True), [row, 0], out)


def set_cube_tiles(left: pypto.Tensor, columns: int, tiling: Tiling) -> None:
    depths = cube_depths(tiling.rows, columns, left.shape[1], pypto.bytes_of(left.dtype), tiling.l1_kb)
    pypto.set_cube_tile_shapes([tiling.rows] * 2, depths, [columns] * 2)


def launch(out: torch.Tensor, x: torch.Tensor, *parameters: Any) -> None:
    """The parameters are those of `infer` in spec.py."""
    weights, form = for_kernel(x, *parameters)
    hidden = x.shape[-1]
    # In fp16, h can overflow. And the cube unit reads a view in place only if its width is a multiple of 16.
    if not form.is_plain or x.dtype == torch.float16 or hidden % 16:
        any_form(out, [x.new_empty(0)] * 2, x, weights, form)
        return
    for x_rows, out_rows in split_rows(x.contiguous().view(-1, hidden), out.view(-1, hidden)):
        tiling = choose_tiling(len(x_rows), hidden, form.inner, 2, live_tiles(form.activation), x.dtype)
        ffn_kernel(x_rows, *weights[:3], out_rows, form.activation, tiling)


def launch_keeping(
    out: torch.Tensor, kept_up: torch.Tensor, kept_gate: torch.Tensor, x: torch.Tensor, *parameters: Any
) -> None:
    """Runs in place of `launch` when gradients will be needed."""
    if out.numel():
        any_form(out, [kept_up, kept_gate], x, *for_kernel(x, *parameters))


if __name__ == "__main__":
    tilebook.main(__file__)
