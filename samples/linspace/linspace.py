"""linspace: a kernel with almost no input. Each value is made from its index."""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, UnsupportedError, ceil_div, chip, from_fp32, spread_flat, to_fp32, tunable

from .linspace_integers import INTEGER_STEPS, fill_integers


# The ends arrive in a tensor. As Python numbers they would be constants, and each new pair would be a compile.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def linspace_kernel(
    ends: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),  # [3, 1]: start, end, half the number of gaps
    origins: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_INT32),  # each block's first index, from its end
    out: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC]),  # [1, steps]
    tiling: Tiling,
):
    """The first half counts up from `start` and the second back from `end`, so both ends are exact."""
    steps, shape = out.shape[1], [1, tiling.tile_columns]
    half = (steps + 1) // 2
    front_blocks = pypto.ceildiv(half, tiling.columns)
    pypto.experimental.set_operation_options(combine_axis=True)  # use a [1, 1] operand without widening it

    for block in pypto.loop(origins.shape[0]):
        pypto.set_pass_options(sg_set_scope=1)  # one task, so that what its tiles share is worked out once
        side = block // front_blocks  # 0 or 1
        begin = side * half + block % front_blocks * tiling.columns
        stop = pypto.min(begin + tiling.columns, half + side * (steps - half))
        pypto.set_vec_tile_shapes(tiling.tile_columns)
        ramp = pypto.arange(tiling.tile_columns)  # the chip makes this 64 values at a time, so the tiles share one
        pypto.set_vec_tile_shapes(*shape)
        origin, line = pypto.view(origins, [1, 1], [block, 0]) + 0, half_line(ends, side)
        for offset in range(0, tiling.columns, tiling.tile_columns):  # a Python loop, unrolled at compile time
            valid = [1, pypto.min(pypto.max(stop - begin - offset, 0), tiling.tile_columns)]
            first = pypto.expand_clone(origin + offset, shape, valid_shape=valid)  # only floats can go unwidened
            y = along(line, first + pypto.reshape(ramp, shape, valid_shape=valid))
            pypto.assemble(from_fp32(y, out.dtype), [0, pypto.min(begin + offset, stop - 1)], out)


def half_line(ends: pypto.Tensor, side: pypto.SymbolicScalar) -> list[pypto.Tensor]:
    """The end that one half counts from, the step, and the least and greatest value of that half."""
    start, end, half_gaps, anchor = [to_fp32(pypto.view(ends, [1, 1], [row, 0])) for row in (0, 1, 2, side)]
    # Halving first keeps end - start from overflowing.
    step, middle = (end * 0.5 - start * 0.5) / half_gaps, start * 0.5 + end * 0.5
    return [anchor, step, pypto.minimum(anchor, middle), pypto.maximum(anchor, middle)]


# EDIT: the formula.
def along(line: list[pypto.Tensor], indices: pypto.Tensor) -> pypto.Tensor:
    anchor, step, least, greatest = line
    y = to_fp32(indices) * step + anchor  # indices are integers until here, since fp32 cannot count past 2^24
    return pypto.minimum(pypto.maximum(y, least), greatest)  # or rounding could make the halves cross


@tunable
def choose_tiling(steps: int, dtype: torch.dtype) -> Space[Tiling]:
    # For each element: the ramp, a cast's input and output, and the tile that is being stored.
    return spread_flat(steps, chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize))


def launch(out: torch.Tensor, start: float | torch.Tensor, end: float | torch.Tensor, steps: int, *_: Any) -> None:
    limit = chip.MAX_ELEMENTS if out.is_floating_point() else INTEGER_STEPS
    if steps > limit:
        raise UnsupportedError(f"linspace: the chip makes up to {limit:,} steps of {out.dtype}, got {steps:,}.")
    end = end if steps > 1 else start
    if not out.is_floating_point():
        fill_integers(out, start, end)
        return
    tiling, half = choose_tiling(steps, out.dtype), (steps + 1) // 2
    ends = torch.stack([as_fp32(value, out.device) for value in (start, end, max((steps - 1) / 2, 1))])
    front = torch.arange(0, half, tiling.columns, dtype=torch.int32, device=out.device)
    origins = torch.cat([front, front[: ceil_div(steps - half, tiling.columns)] + (half - steps + 1)])
    linspace_kernel(ends[:, None], origins[:, None], out.view(1, -1), tiling)


def as_fp32(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A 0-d tensor on `device`. One that is there already is never read by the host, which would wait for it."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, torch.float32)
    return torch.full((), value, dtype=torch.float32, device=device)


if __name__ == "__main__":
    tilebook.main(__file__)
