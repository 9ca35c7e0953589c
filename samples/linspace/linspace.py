"""linspace: a kernel with almost no input. Each value is made from its index."""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, UnsupportedError, chip, from_fp32, spread_flat, to_fp32, tunable


# The ends arrive in a tensor. As Python numbers they would be constants, and each new pair would be a compile.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def linspace_kernel(
    ends: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),  # [3, 1]: start, end, half the number of gaps
    ramp: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_INT32),  # [[0, 1, 2, ...]], one tile long
    origins: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_INT32),  # each block's first index, from its end
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    tiling: Tiling,
):
    """The first half counts up from `start` and the second back from `end`, so both ends are exact."""
    steps = out.shape[1]
    half = (steps + 1) // 2
    front_blocks = pypto.ceildiv(half, tiling.columns)
    pypto.set_vec_tile_shapes(1, tiling.tile_columns)
    pypto.experimental.set_operation_options(combine_axis=True)  # use a [1, 1] operand without widening it

    for block in pypto.loop(origins.shape[0]):
        pypto.set_pass_options(sg_set_scope=1)  # one task, so that what its tiles share is worked out once
        side = block // front_blocks  # 0 or 1
        begin, stop = side * half + block % front_blocks * tiling.columns, half + side * (steps - half)
        origin = pypto.view(origins, [1, 1], [block, 0]) + 0
        line = mirrored_line(ends, side)
        for offset in range(0, tiling.columns, tiling.tile_columns):  # a Python loop, unrolled at compile time
            size = min(tiling.tile_columns, tiling.columns - offset)
            # A tile made by pypto.arange cannot be given a valid shape that lasts, so the ramp is loaded.
            valid = [1, pypto.min(pypto.max(stop - begin - offset, 0), size)]
            indices = pypto.view(ramp, [1, size], [0, 0], valid_shape=valid) + (origin + offset)
            pypto.assemble(from_fp32(along(line, indices), out.dtype), [0, pypto.min(begin + offset, stop - 1)], out)


def mirrored_line(ends: pypto.Tensor, side: pypto.SymbolicScalar) -> list[pypto.Tensor]:
    """One half's anchor, step and middle value, times a mirror of ±1 that makes it rise from the anchor."""
    start, end, half_gaps, anchor = (to_fp32(pypto.view(ends, [1, 1], [row, 0])) for row in (0, 1, 2, side))
    # Halving first keeps end - start from overflowing.
    step, middle = (end * 0.5 - start * 0.5) / half_gaps, start * 0.5 + end * 0.5
    mirror = pypto.where(pypto.gt(anchor, middle), -1.0, 1.0)
    return [anchor * mirror, step * mirror, middle * mirror, mirror]


# EDIT: the formula.
def along(line: list[pypto.Tensor], indices: pypto.Tensor) -> pypto.Tensor:
    anchor, step, middle, mirror = line
    y = to_fp32(indices) * step + anchor  # indices are integers until here, since fp32 cannot count past 2^24
    # Past 2^22 steps, rounding could make the halves cross; the minimum stops that. Adding 0 turns -0 into 0.
    return pypto.minimum(y, middle) * mirror + 0.0


INTEGER_BLOCK, INTEGER_STEPS = 4096, 2**28  # within these, no product below leaves int32
BY_WAY_OF_FP16 = (pypto.DT_INT8, pypto.DT_UINT8)  # the chip has no cast to these from int32


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def integer_linspace_kernel(
    table: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_INT32),  # seven numbers for each block
    ramp: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_INT32),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
):
    pypto.set_vec_tile_shapes(1, INTEGER_BLOCK)
    for block in pypto.loop(table.shape[0] // 7):
        pypto.set_pass_options(sg_set_scope=1)
        first = block * INTEGER_BLOCK
        i = pypto.view(ramp, ramp.shape, [0, 0], valid_shape=[1, pypto.min(out.shape[1] - first, INTEGER_BLOCK)]) + 0
        y = exact_values(i, table, block)
        if out.dtype in BY_WAY_OF_FP16:
            y = pypto.cast(to_fp32(y), pypto.DT_FP16)
        pypto.assemble(y if y.dtype == out.dtype else pypto.cast(y, out.dtype), [0, first], out)


def exact_values(i: pypto.Tensor, table: pypto.Tensor, block: pypto.SymbolicScalar) -> pypto.Tensor:
    """base + 2 * i * half_step + (left + i * rest) / gaps, cut toward zero.

    The chip has no integer division. fp32 finds the nearest quotient, and the remainder, worked out exactly from
    16-bit halves, says on which side of it the true value lies.
    """
    numbers = [pypto.view(table, [1, 1], [7 * block + row, 0]) + 0 for row in range(7)]
    base, half_step, left, rest_high, rest_low, gaps_high, gaps_low = numbers
    rest = to_fp32(rest_high) * 65536.0 + to_fp32(rest_low)
    gaps = to_fp32(gaps_high) * 65536.0 + to_fp32(gaps_low)
    quotient = pypto.cast((to_fp32(i) * rest + to_fp32(left)) / gaps, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
    remainder = (i * rest_high - quotient * gaps_high) * 65536 + (i * rest_low - quotient * gaps_low + left)
    nearest = i * half_step + base + quotient + i * half_step
    sign, side = (pypto.maximum(pypto.minimum(value, 1), -1) for value in (nearest, remainder))
    return nearest + sign * pypto.minimum(sign * side, 0)


@tunable
def choose_tiling(steps: int, dtype: torch.dtype) -> Space[Tiling]:
    return spread_flat(steps, chip.UB_SAFE_BYTES // (3 * 4))  # an operation's input and output, and the next load


def launch(out: torch.Tensor, start: float | torch.Tensor, end: float | torch.Tensor, steps: int, *_: Any) -> None:
    limit = chip.MAX_ELEMENTS if out.is_floating_point() else INTEGER_STEPS
    if steps > limit:
        raise UnsupportedError(f"linspace: the chip makes up to {limit:,} steps of {out.dtype}, got {steps:,}.")
    end = end if steps > 1 else start
    if not out.is_floating_point():
        integer_linspace_kernel(
            integer_table(start, end, out), counting(0, INTEGER_BLOCK, 1, out)[None], out.view(1, -1)
        )
        return
    tiling, half = choose_tiling(steps, out.dtype), (steps + 1) // 2
    ends = torch.stack([on_device(value, out, torch.float32) for value in (start, end, max((steps - 1) / 2, 1))])
    origins = torch.cat([counting(0, half, tiling.columns, out), counting(half - steps + 1, 1, tiling.columns, out)])
    ramp = counting(0, tiling.tile_columns, 1, out)
    linspace_kernel(ends[:, None], ramp[None], origins[:, None], out.view(1, -1), tiling)


def counting(first: int, stop: int, step: int, out: torch.Tensor) -> torch.Tensor:
    return torch.arange(first, stop, step, dtype=torch.int32, device=out.device)


def on_device(value: float | torch.Tensor, out: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A 0-d tensor beside `out`. One that is there already is never read by the host, which would wait for it."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(out.device, dtype)
    return torch.full((), value if dtype.is_floating_point else int(value), dtype=dtype, device=out.device)


def integer_table(start: float | torch.Tensor, end: float | torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Where each block starts takes 64-bit division, which kernels lack. It is one row for 4,096 values."""
    for name, value in ("start", start), ("end", end):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            fits = out.dtype != torch.int64 or not (value.is_floating_point() or value.dtype == torch.int64)
        else:
            fits = -(2**31) <= int(value) < 2**31
        if not fits:
            raise UnsupportedError(
                f"linspace: the chip counts in int32, so `{name}` must lie within ±2^31. "
                "A tensor on the NPU must be of int32 to show that: pass it as tensor.int()."
            )
    first, gaps = on_device(start, out, torch.int64), max(len(out) - 1, 1)
    span = on_device(end, out, torch.int64) - first
    travelled = torch.arange(0, len(out), INTEGER_BLOCK, device=out.device) * span
    half_step, rest = span // (2 * gaps), span % (2 * gaps)
    gaps_halves = (torch.full_like(first, part) for part in divmod(gaps, 65536))
    numbers = first + travelled // gaps, half_step, travelled % gaps, rest // 65536, rest % 65536, *gaps_halves
    return torch.stack(torch.broadcast_tensors(*numbers), 1).int().view(-1, 1)


if __name__ == "__main__":
    tilebook.main(__file__)
