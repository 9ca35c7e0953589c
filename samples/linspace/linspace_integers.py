"""linspace for integer dtypes. It is exact, though the chip has neither integer division nor 64-bit arithmetic."""

import pypto
import torch

from tilebook.tiles import UnsupportedError, to_fp32

INTEGER_BLOCK, INTEGER_STEPS = 2048, 2**28  # within these, no product below leaves int32
BY_WAY_OF_FP16 = (pypto.DT_INT8, pypto.DT_UINT8)  # the chip has no cast to these from int32


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def integer_linspace_kernel(
    table: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_INT32),  # seven numbers for each block
    out: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC]),
):
    pypto.experimental.set_operation_options(combine_axis=False)
    for block in pypto.loop(table.shape[0] // 7):
        pypto.set_pass_options(sg_set_scope=1)
        first = block * INTEGER_BLOCK
        shape, valid = [1, INTEGER_BLOCK], [1, pypto.min(out.shape[1] - first, INTEGER_BLOCK)]
        pypto.set_vec_tile_shapes(INTEGER_BLOCK)
        ramp = pypto.arange(INTEGER_BLOCK)
        pypto.set_vec_tile_shapes(*shape)
        # The whole tile is reshaped: with a valid shape, reshape would repack its elements.
        index = pypto.full(shape, 0, pypto.DT_INT32, valid_shape=valid) + pypto.reshape(ramp, shape)
        numbers = []
        for row in range(7):
            number = pypto.view(table, [1, 1], [7 * block + row, 0])
            numbers.append(pypto.expand_clone(number, shape, valid_shape=valid))
        y = exact_values(index, numbers)
        if out.dtype in BY_WAY_OF_FP16:
            y = pypto.cast(to_fp32(y), pypto.DT_FP16)
        pypto.assemble(y if y.dtype == out.dtype else pypto.cast(y, out.dtype), [0, first], out)


def exact_values(i: pypto.Tensor, numbers: list[pypto.Tensor]) -> pypto.Tensor:
    """base + 2 * i * half_step + (left + i * rest) / gaps, cut toward zero.

    The chip has no integer division. fp32 finds the nearest quotient, and the remainder, worked out exactly from
    16-bit halves, says on which side of it the true value lies.
    """
    base, half_step, left, rest_high, rest_low, gaps_high, gaps_low = numbers
    rest = to_fp32(rest_high) * 65536.0 + to_fp32(rest_low)
    gaps = to_fp32(gaps_high) * 65536.0 + to_fp32(gaps_low)
    quotient = pypto.cast((to_fp32(i) * rest + to_fp32(left)) / gaps, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
    remainder = (i * rest_high - quotient * gaps_high) * 65536 + (i * rest_low - quotient * gaps_low + left)
    nearest = base + i * half_step + quotient + i * half_step
    sign, side = [pypto.maximum(pypto.minimum(value, 1), -1) for value in (nearest, remainder)]
    return nearest + sign * pypto.minimum(sign * side, 0)


def integer_table(start: float | torch.Tensor, end: float | torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Where each block starts takes 64-bit division, which kernels lack. It is seven numbers for 2,048 values."""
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
    first, last = (as_int64(value, out.device) for value in (start, end))
    span, gaps = last - first, max(len(out) - 1, 1)
    travelled, left = divided(torch.arange(0, len(out), INTEGER_BLOCK, device=out.device) * span, gaps)
    half_step, rest = divided(span, 2 * gaps)
    gaps_halves = (torch.full_like(first, part) for part in divmod(gaps, 65536))
    numbers = first + travelled, half_step, left, *divided(rest, 65536), *gaps_halves
    return torch.stack(torch.broadcast_tensors(*numbers), 1).int().view(-1, 1)


def as_int64(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, torch.int64)
    return torch.full((), int(value), dtype=torch.int64, device=device)


def divided(values: torch.Tensor, divisor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """divmod. torch_npu's int64 % runs on the vector unit, which promises no range."""
    quotient = values // divisor
    return quotient, values - quotient * divisor


def fill_integers(out: torch.Tensor, start: float | torch.Tensor, end: float | torch.Tensor) -> None:
    integer_linspace_kernel(integer_table(start, end, out), out.view(1, -1))
