"""SiLU, GELU, SwiGLU and GeGLU: one elementwise kernel. The formulas are in activation_formulas.py."""

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, as_matrices, chip, from_fp32, merge_tiles, spread_elements, to_fp32, tunable

from .activation_formulas import FORMULAS, gelu_form


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def activation_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    up: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    starts: tuple,  # the columns at which x's and up's rows start: both may be halves of one wider matrix
    formula: str,
    gated: bool,
    tiling: Tiling,
):
    """out = formula(x), times `up` if `gated`. Each element is read once and written once."""
    rows, columns = out.shape
    shape = [tiling.rows, tiling.columns]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            y = FORMULAS[formula][0](to_fp32(pypto.view(x, shape, [row, starts[0] + column], valid_shape=valid)))
            if gated:
                y = y * to_fp32(pypto.view(up, shape, [row, starts[1] + column], valid_shape=valid))
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


@tunable
def choose_tiling(size: int, width: int, formula: str, gated: bool, dtype: torch.dtype) -> Space[Tiling]:
    # For each element: the formula's tiles, the next loads, and 2 bytes for the gaps that they leave in the buffer.
    live_bytes = 4 * FORMULAS[formula][1] + (1 + gated) * dtype.itemsize + 2
    # PyPTO's examples take everything at once, in tiles of 32 x 32. More than 2^21 at once takes minutes to compile.
    return spread_elements(size, width, chip.UB_SAFE_BYTES // live_bytes, Tiling(1, min(size, 2**21), 1, 1024, 1))


def run(formula: str, out: torch.Tensor, x: torch.Tensor, up: torch.Tensor | None = None) -> None:
    """Shapes mean nothing to an elementwise operator, so dense tensors become one long row, whatever their rank."""
    gated = up is not None
    for (out_rows, *inputs), (_, *starts) in as_matrices(out, x, *([] if up is None else [up])):
        rows, width = out_rows.shape
        tiling = choose_tiling(rows * width, width if rows > 1 else 0, formula, gated, out.dtype)
        activation_kernel(inputs[0], inputs[-1], out_rows, tuple(starts), formula, gated, tiling)


# EDIT: a launch for each operator.
def launch_silu(out: torch.Tensor, x: torch.Tensor) -> None:
    run("silu", out, x)


def launch_gelu(out: torch.Tensor, x: torch.Tensor, approximate: str) -> None:
    run(gelu_form(approximate, out.dtype), out, x)


def launch_swiglu(out: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> None:
    run("silu", out, gate, up)


def launch_geglu(out: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, approximate: str) -> None:
    run(gelu_form(approximate, out.dtype), out, gate, up)


if __name__ == "__main__":
    tilebook.main(__file__)
