"""The activations' gradients. With y = f(x) * up, x gets grad * up * f'(x), and up gets grad * f(x)."""

import math
from collections.abc import Iterator

import pypto
import torch
from torch import Tensor

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, merge_tiles, spread_elements, to_fp32, tunable

from .activation import CUBIC, LINEAR, Formula, as_long_rows, tail_ratio


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def activation_backward_kernel(
    grad: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # one long row
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # this and grad_up are not used unless `gated`
    grad_x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    grad_up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    formula: str,
    gated: bool,
    tiling: Tiling,
):
    """Each element is read once, for both gradients."""
    size, shape = grad_x.shape[1], [1, tiling.columns]
    pypto.set_vec_tile_shapes(1, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for at in pypto.loop(0, size, tiling.columns):
        pypto.set_pass_options(sg_set_scope=1)
        valid = [1, pypto.min(size - at, tiling.columns)]
        upstream = to_fp32(pypto.view(grad, shape, [0, at], valid_shape=valid))
        y, slope = SLOPES[formula].compute(to_fp32(pypto.view(x, shape, [0, at], valid_shape=valid)))
        if gated:
            pypto.assemble(from_fp32(y * upstream, x.dtype), [0, at], grad_up)
            slope = slope * to_fp32(pypto.view(up, shape, [0, at], valid_shape=valid))
        pypto.assemble(from_fp32(slope * upstream, x.dtype), [0, at], grad_x)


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
    """The slope passes through 0, so even a 16-bit one needs the fit that is good to fp32."""
    a = pypto.minimum(pypto.abs(x), 15.0)
    bell, ratio = pypto.exp(x * x * -0.5), tail_ratio(a)
    below = (ratio - a * (1 / math.sqrt(2 * math.pi))) * bell  # the slope at -a. That at a is 1 less this.
    return pypto.maximum(x, 0.0) - ratio * bell * a, pypto.where(pypto.gt(x, 0.0), below * -1.0 + 1.0, below)


# EDIT: the name by which the kernel takes each.
SLOPES = {
    "silu": Formula(silu_and_slope, live_tiles=5),
    "gelu_tanh": Formula(gelu_tanh_and_slope, live_tiles=6),
    "gelu": Formula(gelu_and_slope, live_tiles=7),
}


@tunable
def choose_tiling(size: int, width: int, formula: str, gated: bool, dtype: torch.dtype) -> Space[Tiling]:
    """One long row has `width` 0."""
    live_bytes = 4 * SLOPES[formula].live_tiles + (4 if gated else 1) * dtype.itemsize  # with the tiles in transit
    return spread_elements(size, width, chip.UB_SAFE_BYTES // live_bytes)


def run(formula: str, grad_x: Tensor, grad_out: Tensor, x: Tensor) -> None:
    for result, grad, row in as_long_rows(grad_x, grad_out, x):
        tiling = choose_tiling(row.numel(), 0, formula, False, x.dtype)
        activation_backward_kernel(grad, row, row, result, row, formula, False, tiling)


def run_gated(formula: str, grad_gate: Tensor | None, grad_up: Tensor | None, *inputs: Tensor) -> None:
    """`inputs` are grad_out, gate and up."""
    for both in in_one_layout(grad_gate, grad_up):
        for for_gate, for_up, *rows in as_long_rows(*both, *inputs):
            tiling = choose_tiling(for_gate.numel(), 0, formula, True, for_gate.dtype)
            activation_backward_kernel(*rows, for_gate, for_up, formula, True, tiling)


def in_one_layout(grad_gate: Tensor | None, grad_up: Tensor | None) -> Iterator[list[Tensor]]:
    """Yields once. The kernel makes both gradients in one memory order, even if one is not needed or has another."""
    like = grad_up if grad_gate is None else grad_gate
    assert like is not None
    both = [
        g if g is not None and g.stride() == like.stride() else torch.empty_like(like) for g in (grad_gate, grad_up)
    ]
    yield both
    if grad_up is not None and grad_up is not both[1]:
        grad_up.copy_(both[1])


# EDIT: a launch for each operator.
def launch_silu(grad_x: Tensor, grad_out: Tensor, x: Tensor) -> None:
    run("silu", grad_x, grad_out, x)


def launch_gelu(grad_x: Tensor, grad_out: Tensor, x: Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu", grad_x, grad_out, x)


def launch_swiglu(grad_gate: Tensor | None, grad_up: Tensor | None, grad_out: Tensor, gate: Tensor, up: Tensor) -> None:
    run_gated("silu", grad_gate, grad_up, grad_out, gate, up)


def launch_geglu(
    grad_gate: Tensor | None, grad_up: Tensor | None, grad_out: Tensor, gate: Tensor, up: Tensor, approximate: str
) -> None:
    run_gated("gelu_tanh" if approximate == "tanh" else "gelu", grad_gate, grad_up, grad_out, gate, up)


if __name__ == "__main__":
    tilebook.main(__file__)
