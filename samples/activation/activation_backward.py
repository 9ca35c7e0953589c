"""The activations' gradients. With y = f(x) * up, x gets grad * up * f'(x), and up gets grad * f(x)."""

import math
from typing import Any

import pypto
import torch
from torch import Tensor

import tilebook
from tilebook.tiles import Space, Tiling, as_matrices, chip, from_fp32, merge_tiles, spread_elements, to_fp32, tunable

from .activation_formulas import CUBIC, LINEAR, tail_ratio


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def activation_backward_kernel(
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    starts: tuple,  # the columns at which the rows of grad, x and up start
    formula: str,
    gated: bool,
    tiling: Tiling,
):
    """Each element is read once, for both gradients."""
    rows, columns = grad_x.shape
    shape = [tiling.rows, tiling.columns]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            upstream = to_fp32(pypto.view(grad, shape, [row, starts[0] + column], valid_shape=valid))
            y, slope = SLOPES[formula][0](to_fp32(pypto.view(x, shape, [row, starts[1] + column], valid_shape=valid)))
            if gated:
                pypto.assemble(from_fp32(y * upstream, x.dtype), [row, column], grad_up)
                slope = slope * to_fp32(pypto.view(up, shape, [row, starts[2] + column], valid_shape=valid))
            pypto.assemble(from_fp32(slope * upstream, x.dtype), [row, column], grad_x)


# EDIT: each formula gives f(x) and f'(x).
def silu_and_slope(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    divisor = pypto.exp(x * -1.0) + 1.0
    y = x / divisor
    return y, (x - y + 1.0) / divisor


def gelu_tanh_and_slope(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    near = pypto.clip(x, -12.0, 12.0)  # beyond this the slope is 0 or 1, and x² could overflow
    square = near * near
    divisor = pypto.exp((square * -CUBIC - LINEAR) * near) + 1.0
    return x / divisor, ((near - near / divisor) * (square * (3 * CUBIC) + LINEAR) + 1.0) / divisor


def gelu_and_slope(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The slope passes through 0, where the forward's 16-bit forms would leave no digit of it."""
    a = pypto.minimum(pypto.abs(x), 15.0)
    bell, ratio = pypto.exp(x * x * -0.5), tail_ratio(a)
    below = (ratio - a * (1 / math.sqrt(2 * math.pi))) * bell  # the slope at -a. That at a is 1 less this.
    return pypto.maximum(x, 0.0) - ratio * bell * a, pypto.where(pypto.gt(x, 0.0), below * -1.0 + 1.0, below)


# Each formula, with the number of fp32 tiles that are live at once.
SLOPES = {"silu": (silu_and_slope, 5), "gelu_tanh": (gelu_tanh_and_slope, 6), "gelu": (gelu_and_slope, 7)}


@tunable
def choose_tiling(size: int, width: int, formula: str, gated: bool, dtype: torch.dtype) -> Space[Tiling]:
    live_bytes = 4 * SLOPES[formula][1] + (4 if gated else 1) * dtype.itemsize  # with the tiles in transit
    return spread_elements(size, width, chip.UB_SAFE_BYTES // live_bytes)


def run(formula: str, gradients: list[Tensor], grad_out: Tensor, *inputs: Tensor) -> None:
    """There is a gradient for each input, and all have one layout."""
    count = len(inputs)
    for matrices, starts in as_matrices(*gradients, grad_out, *inputs):
        outs, (grad, x), (rows, width) = matrices[:count], matrices[count : count + 2], matrices[0].shape
        tiling = choose_tiling(rows * width, width if rows > 1 else 0, formula, count > 1, x.dtype)
        up, grad_up = (matrices[-1], outs[1]) if count > 1 else (x, x)  # with no gate, the kernel uses neither
        activation_backward_kernel(grad, x, up, outs[0], grad_up, starts[count:], formula, count > 1, tiling)


def run_gated(formula: str, grad_gate: Tensor | None, grad_up: Tensor | None, *tensors: Tensor) -> None:
    like = grad_up if grad_gate is None else grad_gate
    assert like is not None
    both = [
        g if g is not None and g.stride() == like.stride() else torch.empty_like(like) for g in (grad_gate, grad_up)
    ]
    run(formula, both, *tensors)
    if grad_up is not None and grad_up is not both[1]:
        grad_up.copy_(both[1])


def launch_silu(grad_x: Tensor, grad_out: Tensor, x: Tensor) -> None:
    run("silu", [grad_x], grad_out, x)


def launch_gelu(grad_x: Tensor, grad_out: Tensor, x: Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu", [grad_x], grad_out, x)


def launch_swiglu(*gradients_and_inputs: Any) -> None:
    run_gated("silu", *gradients_and_inputs)


def launch_geglu(*gradients_and_inputs: Any) -> None:
    *tensors, approximate = gradients_and_inputs
    run_gated("gelu_tanh" if approximate == "tanh" else "gelu", *tensors)


if __name__ == "__main__":
    tilebook.main(__file__)
