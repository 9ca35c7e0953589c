"""linspace: `steps` evenly spaced values from `start` to `end`. Each is made from its index.

You will learn how to give a kernel scalars that change from call to call. A Python number is a constant of the compiled
kernel, so each new value would be a compile. The ends arrive in a small tensor instead.
"""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, UnsupportedError, chip, from_fp32, spread_flat, to_fp32, tunable

from .linspace_integers import INTEGER_STEPS, fill_integers


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def linspace_kernel(
    scalars: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),  # [3, 1]: start, end, half the number of gaps
    out: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC]),  # [1, steps]
    tiling: Tiling,
):
    """The first half counts up from `start` and the second back from `end`, so both ends are exact."""
    steps, shape = out.shape[1], [1, tiling.tile_columns]
    half = (steps + 1) // 2
    pypto.experimental.set_operation_options(combine_axis=True)  # use a [1, 1] operand without widening it first

    for is_second in (False, True):  # a Python loop is unrolled when the kernel is compiled
        first, stop = (half, steps) if is_second else (0, half)
        for block in pypto.loop(first, stop, tiling.columns, name=f"half_{is_second}", idx_name=f"block_{is_second}"):
            pypto.set_pass_options(sg_set_scope=1)  # one task, so that its tiles share the ramp and the scalars
            ramp = counting(tiling.tile_columns)

            # A run-time scalar is a [1, 1] view. It takes part in arithmetic as any tile does, and broadcasts.
            start = to_fp32(pypto.view(scalars, [1, 1], [0, 0]))
            end = to_fp32(pypto.view(scalars, [1, 1], [1, 0]))
            half_gaps = to_fp32(pypto.view(scalars, [1, 1], [2, 0]))
            step = (end * 0.5 - start * 0.5) / half_gaps  # halving first keeps end - start from overflowing
            anchor, anchor_index = (end, steps - 1) if is_second else (start, 0)
            middle = start * 0.5 + end * 0.5
            least, greatest = pypto.minimum(anchor, middle), pypto.maximum(anchor, middle)

            for offset in range(0, tiling.columns, tiling.tile_columns):
                at = block + pypto.min(stop - 1 - block, offset)  # a tile past the stop is empty, but must lie in `out`
                valid = [1, pypto.min(pypto.max(stop - block - offset, 0), tiling.tile_columns)]
                # A run-time integer, such as a loop's index or a DYNAMIC size, becomes a tile by way of `full`.
                index = pypto.full(shape, at - anchor_index, pypto.DT_INT32, valid_shape=valid) + ramp
                # EDIT: the formula. The index is an integer until here, since fp32 cannot count past 2^24.
                y = to_fp32(index) * step + anchor
                y = pypto.minimum(pypto.maximum(y, least), greatest)  # or rounding could make the halves cross
                pypto.assemble(from_fp32(y, out.dtype), [0, at], out)


def counting(length: int) -> pypto.Tensor:
    """0, 1, 2, ... in a row, whose shape is left set for the tiles. `arange` gives one axis only."""
    pypto.set_vec_tile_shapes(length)
    ramp = pypto.arange(length)
    pypto.set_vec_tile_shapes(1, length)
    return pypto.reshape(ramp, [1, length])


@tunable
def choose_tiling(steps: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the bytes that are live for each element: the ramp, a cast's input and output, and the tile being stored.
    return spread_flat(steps, chip.UB_SAFE_BYTES // (3 * 4 + dtype.itemsize))


def launch(out: torch.Tensor, start: float | torch.Tensor, end: float | torch.Tensor, steps: int, *_: Any) -> None:
    limit = chip.MAX_ELEMENTS if out.is_floating_point() else INTEGER_STEPS
    if steps > limit:
        raise UnsupportedError(f"linspace: the chip makes up to {limit:,} steps of {out.dtype}, got {steps:,}.")
    end = end if steps > 1 else start  # an unused end may be infinite
    if not out.is_floating_point():
        return fill_integers(out, start, end)
    # EDIT: the run-time scalars.
    scalars = torch.stack([as_fp32(value, out.device) for value in (start, end, max((steps - 1) / 2, 1))])
    linspace_kernel(scalars[:, None], out.view(1, -1), choose_tiling(steps, out.dtype))


def as_fp32(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A 0-d tensor on `device`. One that is there already is never read by the host, which would wait for it."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, torch.float32)
    return torch.full((), value, dtype=torch.float32, device=device)


if __name__ == "__main__":
    tilebook.main(__file__)
