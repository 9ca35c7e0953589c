"""The torch_npu operators that scripts use for their expected values, written from their formulas."""

import enum
from typing import Any

import torch
from torch import Tensor

from tilebook.emu import cube
from tilebook.hosting.standin.npu import ND, missing
from tilebook.hosting.standin.tensor import NpuTensor

__all__ = [
    "Format",
    "get_npu_format",
    "npu_add_rms_norm",
    "npu_dtype_cast",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_format_cast_",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
]


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = ND
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    if not isinstance(tensor, NpuTensor):
        raise RuntimeError(f"Only a tensor on the NPU has a format, and this one is on {tensor.device}.")
    return tensor.host.untyped_storage()


def get_npu_format(tensor: Tensor) -> Format:
    return Format(torch.npu.formats.get(_storage(tensor), ND))  # type: ignore[attr-defined]


def npu_format_cast_(tensor: Tensor, acl_format: int) -> Tensor:
    """The format is a label on the memory, which views share. The values stay in their plain order."""
    torch.npu.formats[_storage(tensor)] = Format(acl_format)  # type: ignore[attr-defined]
    return tensor


def npu_format_cast(tensor: Tensor, acl_format: int) -> Tensor:
    if get_npu_format(tensor) == acl_format:
        return tensor
    return npu_format_cast_(tensor.clone(memory_format=torch.contiguous_format), acl_format)


def _refuse_others(operator: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise missing(f"`{name}` for torch_npu.{operator}")


def npu_dtype_cast(tensor: Tensor, dtype: torch.dtype, **others: Any) -> Tensor:
    _refuse_others("npu_dtype_cast", **others)
    return tensor.to(dtype)


def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * value).to(x.dtype)


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The result, and the reciprocal of each root mean square."""
    inverse = (x.float().square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x.float() * inverse * gamma.float()).to(x.dtype), inverse


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """`r1` holds the cosines, and `r2` the sines."""
    if rotary_mode not in ("half", "interleave"):
        raise missing(f"rotary_mode {rotary_mode!r} for torch_npu.npu_rotary_mul")
    axis = -2 if rotary_mode == "half" else -1
    first, second = x.float().unflatten(-1, (2, -1) if axis == -2 else (-1, 2)).unbind(axis)
    return (x.float() * r1.float() + torch.stack([-second, first], axis).flatten(-2) * r2.float()).to(x.dtype)


def _to_integers(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def npu_dynamic_quant(
    x: Tensor, *, smooth_scales: Tensor | None = None, dst_type: Any = None, **others: Any
) -> tuple[Tensor, Tensor]:
    """int8 values, and for each row the fp32 scale that restores them."""
    _refuse_others("npu_dynamic_quant", dst_type=None if dst_type == torch.int8 else dst_type, **others)
    values = x.float() if smooth_scales is None else x.float() * smooth_scales.float()
    largest = values.abs().amax(-1, keepdim=True)
    return _to_integers((values * (127 / largest)).nan_to_num(0), torch.int8), largest[..., 0] / 127


def npu_quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: torch.dtype, axis: int = 1, div_mode: bool = True
) -> Tensor:
    """`x` is divided by `scales` along `axis`, or multiplied if `div_mode` is off."""
    plain = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}.get(dtype, dtype)
    if plain not in (torch.int8, torch.uint8, torch.int32):
        raise missing(f"{dtype} for torch_npu.npu_quantize")
    along = (-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    values = (torch.div if div_mode else torch.mul)(x.float(), scales.float().reshape(along))
    return _to_integers(values if zero_points is None else values + zero_points.float().reshape(along), plain)


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    **others: Any,
) -> Tensor:
    """An int32 bias is added to the exact sum, and a float one after the scales."""
    _refuse_others("npu_quant_matmul", **others)
    if (x1.dtype, x2.dtype) != (torch.int8, torch.int8) or not scale.is_floating_point():
        raise missing(f"torch_npu.npu_quant_matmul of {x1.dtype} and {x2.dtype} with a scale of {scale.dtype}")
    total = cube.product(x1, x2).int()
    if bias is not None and not bias.is_floating_point():
        total, bias = total + bias, None
    if output_dtype == torch.int32:
        return total
    values = total.float() * scale.float()
    if pertoken_scale is not None:
        values = values * pertoken_scale.float()[..., None]
    for term in (bias, offset):
        values = values if term is None else values + term.float()
    return _to_integers(values, torch.int8) if output_dtype in (None, torch.int8) else values.to(output_dtype)
