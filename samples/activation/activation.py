"""SiLU, GELU, SwiGLU and GeGLU, as one elementwise kernel. A gated form is formula(gate) * up.

You will learn how to build a function that PyPTO lacks from those that it has, so that it is right far below zero too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pypto
import torch
from torch import Tensor

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    chip,
    from_fp32,
    in_memory_order,
    merge_tiles,
    split_rows,
    spread_elements,
    to_fp32,
    tunable,
)

# The tanh GELU is x * sigmoid(LINEAR * x + CUBIC * x³).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def activation_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # one long row
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # not read unless `gated`
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    formula: str,
    gated: bool,
    tiling: Tiling,
):
    """Each element is read once and written once."""
    size, shape = out.shape[1], [1, tiling.columns]
    pypto.set_vec_tile_shapes(1, tiling.tile_columns)
    merge_tiles(tiling.merge)  # in one task, a tile loads while the one before it is computed
    pypto.experimental.set_operation_options(combine_axis=False)  # its default differs between releases

    for at in pypto.loop(0, size, tiling.columns):
        pypto.set_pass_options(sg_set_scope=1)  # or PyPTO 9.1 cuts a long formula into several tasks
        valid = [1, pypto.min(size - at, tiling.columns)]
        y = FORMULAS[formula].compute(to_fp32(pypto.view(x, shape, [0, at], valid_shape=valid)))
        if gated:
            y = y * to_fp32(pypto.view(up, shape, [0, at], valid_shape=valid))
        pypto.assemble(from_fp32(y, out.dtype), [0, at], out)


# EDIT: the formulas. Each takes and gives an fp32 tile.
def silu(x: pypto.Tensor) -> pypto.Tensor:
    # Not x * pypto.sigmoid(x), which forgets a tail's valid shape. Far below zero this is x / inf = -0.
    return x / (pypto.exp(x * -1.0) + 1.0)


def gelu_tanh(x: pypto.Tensor) -> pypto.Tensor:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which neither cancels below zero nor makes inf / inf.
    return x / (pypto.exp((x * x * -CUBIC - LINEAR) * x) + 1.0)


def gelu_fp32(x: pypto.Tensor) -> pypto.Tensor:
    """x * Φ(x) = max(x, 0) - |x| * Φ(-|x|). PyPTO 0.2.0 has no erf, and 1 + erf would cancel below zero anyway."""
    size = pypto.abs(pypto.minimum(x, 15.0))  # past 15 the exponential is 0; the minimum keeps inf * 0 away from +inf
    return pypto.maximum(x, 0.0) - tail_ratio(pypto.minimum(size, 15.0)) * pypto.exp(x * x * -0.5) * size


def tail_ratio(a: pypto.Tensor) -> pypto.Tensor:
    """Φ(-a) / exp(-a²/2), by our minimax fit on [0, 13.5]. It is good to 4e-7, and no term cancels another."""
    above = polynomial(a, (0.398892331, 2.80542146, 8.51214188, 11.7891883))
    return above / polynomial(a, (1.0, 7.02716842, 22.4185597, 35.8366905, 23.5783852))


def polynomial(a: pypto.Tensor, coefficients: Sequence[float]) -> pypto.Tensor:
    """By Horner's rule, from the highest power. The loop is Python's, so the kernel sees only its operations."""
    first, second, *rest = coefficients
    total = (a if first == 1 else a * first) + second
    for coefficient in rest:
        total = total * a + coefficient
    return total


class Formula(NamedTuple):
    compute: Callable[[pypto.Tensor], Any]
    live_tiles: int  # how many fp32 tiles it needs at once. If that is too few, `sim` warns of spills.


# EDIT: a kernel's arguments cannot be functions, so it takes one of these names.
FORMULAS = {
    "silu": Formula(silu, live_tiles=2),
    "gelu_tanh": Formula(gelu_tanh, live_tiles=2),
    "gelu_fp32": Formula(gelu_fp32, live_tiles=4),
}


def tile_elements(formula: Formula, gated: bool, dtype: torch.dtype) -> int:
    # For each element: the formula's tiles, the next loads, and 2 bytes for the gaps that they leave in the buffer.
    return chip.UB_SAFE_BYTES // (4 * formula.live_tiles + (1 + gated) * dtype.itemsize + 2)


@tunable
def choose_tiling(size: int, width: int, formula: str, gated: bool, dtype: torch.dtype) -> Space[Tiling]:
    """The largest tiles that fit, and as many in a block as keep all the cores busy. One long row has `width` 0."""
    return spread_elements(size, width, tile_elements(FORMULAS[formula], gated, dtype), example_tiling(size))


def example_tiling(size: int) -> Tiling:
    """For `tilebook bench` to compare with: PyPTO's examples take everything at once, in tiles of 32 x 32."""
    return Tiling(rows=1, columns=min(size, 2**21), tile_rows=1, tile_columns=1024, merge=1)  # more is slow to compile


def as_long_rows(out: Tensor, *others: Tensor) -> Iterator[list[Tensor]]:
    """Shapes mean nothing to an elementwise kernel, so each tensor becomes one row, or several past 2^31 elements.

    One that has gaps, or another memory order than `out`, is copied.
    """
    for pieces in split_rows(*(each.view(-1, 1) for each in in_memory_order(out, *others))):
        yield [piece.view(1, -1) for piece in pieces]


def run(formula: str, out: Tensor, *inputs: Tensor) -> None:
    """`inputs` is x alone, or gate and up."""
    gated = len(inputs) == 2
    for out_row, *rows in as_long_rows(out, *inputs):
        tiling = choose_tiling(out_row.numel(), 0, formula, gated, out.dtype)
        activation_kernel(rows[0], rows[-1], out_row, formula, gated, tiling)


# EDIT: a launch for each operator.
def launch_silu(out: Tensor, x: Tensor) -> None:
    run("silu", out, x)


def launch_gelu(out: Tensor, x: Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu_fp32", out, x)


def launch_swiglu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    run("silu", out, gate, up)


def launch_geglu(out: Tensor, gate: Tensor, up: Tensor, approximate: str) -> None:
    run("gelu_tanh" if approximate == "tanh" else "gelu_fp32", out, gate, up)


if __name__ == "__main__":
    tilebook.main(__file__)
