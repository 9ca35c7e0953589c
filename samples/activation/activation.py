"""SiLU, GELU, SwiGLU and GeGLU: one loop over a flat tensor, and a formula for each."""

import math
from functools import partial

import pypto
import torch

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    chip,
    from_fp32,
    gelu,
    in_memory_order,
    split_rows,
    spread_flat,
    to_fp32,
    tunable,
)


# EDIT: the formulas. Each takes and gives an fp32 tile.
def silu(x: pypto.Tensor) -> pypto.Tensor:
    # Not x * pypto.sigmoid(x), which forgets a tail's valid shape. Far below zero this is x / inf = -0.
    return x / (pypto.exp(x * -1.0) + 1.0)


def gelu_tanh(x: pypto.Tensor) -> pypto.Tensor:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which neither cancels in the tail nor makes inf / inf.
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (pypto.exp((x * x * (0.044715 * scale) + scale) * x) + 1.0)


# Each formula, with the number of fp32 tiles that it keeps live at once.
FORMULAS = {"silu": (silu, 2), "gelu": (gelu, 5), "gelu_tanh": (gelu_tanh, 2)}


def activate(x: pypto.Tensor, up: pypto.Tensor | None, out: pypto.Tensor, formula: str, tiling: Tiling) -> None:
    """out = formula(x), times `up` if there is one. All three are [1, size]."""
    size = x.shape[1]
    pypto.set_vec_tile_shapes(1, tiling.tile_columns)
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: tiling.merge})
    # Nothing overlaps the work on a task's last tile, so that should be its short one. PyPTO runs the tiles of a
    # task in reverse, so the short one is written first.
    ends = range(tiling.columns, 0, -tiling.tile_columns)
    tiles = [(max(end - tiling.tile_columns, 0), min(end, tiling.tile_columns)) for end in reversed(ends)]

    for block in pypto.loop(0, size, tiling.columns):
        for offset, length in tiles:  # a Python loop, unrolled at compile time
            at = [0, pypto.min(block + offset, size - 1)]  # even an empty view must start inside its tensor
            valid = [1, pypto.min(pypto.max(size - block - offset, 0), length)]
            y = FORMULAS[formula][0](to_fp32(pypto.view(x, [1, length], at, valid_shape=valid)))
            if up is not None:
                y = y * to_fp32(pypto.view(up, [1, length], at, valid_shape=valid))
            pypto.assemble(from_fp32(y, out.dtype), at, out)


# The first axis is always 1. Were it STATIC, the cost model would price every load as 256 elements, and flatter us.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def activation_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    formula: str,
    tiling: Tiling,
):
    activate(x, None, out, formula, tiling)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def gated_kernel(
    gate: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    formula: str,
    tiling: Tiling,
):
    activate(gate, up, out, formula, tiling)


@tunable
def choose_tiling(size: int, formula: str, dtype: torch.dtype) -> Space[Tiling]:
    live_bytes = 4 * FORMULAS[formula][1] + dtype.itemsize  # for each element: the formula's, and the next load's
    # PyPTO's examples take everything at once, in tiles of 32 x 32. More than 2^21 at once takes minutes to compile.
    return spread_flat(size, chip.UB_SAFE_BYTES // live_bytes, example=Tiling(1, min(size, 2**21), 1, 1024, 1))


def run(formula: str, out: torch.Tensor, *inputs: torch.Tensor) -> None:
    """An elementwise operator has no use for shapes, so every tensor is one flat row, whatever its rank."""
    kernel = activation_kernel if len(inputs) == 1 else gated_kernel
    for pieces in split_rows(*(tensor.view(-1, 1) for tensor in in_memory_order(out, *inputs))):
        flat_out, *flat_inputs = (piece.view(1, -1) for piece in pieces)
        kernel(*flat_inputs, flat_out, formula, choose_tiling(flat_out.numel(), formula, out.dtype))


def launch_gelu(out: torch.Tensor, x: torch.Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu", out, x)


def launch_geglu(out: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu", out, gate, up)


launch_silu = launch_swiglu = partial(run, "silu")

if __name__ == "__main__":
    tilebook.main(__file__)
