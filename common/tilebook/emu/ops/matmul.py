"""The cube unit."""

from typing import Any

import pypto
import torch

from tilebook.emu import cube
from tilebook.emu.ops.base import fitted, misuse, operation, spread
from tilebook.emu.ops.elementwise import pointwise
from tilebook.emu.ops.layout import rearranged
from tilebook.emu.ops.refused import ONLY_ON_950, refusal
from tilebook.emu.state import warn
from tilebook.emu.tile import Tile, torch_dtype
from tilebook.tiling import chip

_RESULTS = {
    torch.float32: (torch.float32, torch.float16, torch.bfloat16),
    torch.float16: (torch.float16, torch.float32),
    torch.bfloat16: (torch.bfloat16, torch.float32),
    torch.int8: (torch.int32, torch.float16, torch.bfloat16),
}


@operation("matmul")
def matmul(
    a: Tile,
    b: Tile,
    out_dtype: Any,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: dict[str, Any] | None = None,
) -> Tile:
    dtype = torch_dtype(out_dtype)
    if a.dim != b.dim or not 2 <= a.dim <= 4 or c_matrix_nz or (extend_params and a.dim > 2):
        raise ValueError("it takes two tensors of equal rank, from 2 to 4; extend_params only at 2; no NZ result")
    if a.data.dtype != b.data.dtype or dtype not in _RESULTS.get(a.data.dtype, ()):
        problem = f"the cube unit cannot make {out_dtype.name} from {a.dtype.name} and {b.dtype.name}."
        raise misuse(problem, "give both operands one dtype, and ask for that or fp32 (int32 from int8).")
    _check_limits(a, b)
    a, b = _transposed(a) if a_trans else a, _transposed(b) if b_trans else b
    if a.static[-1] != b.static[-2]:
        raise misuse(f"after any transposing, {list(a.static)} by {list(b.static)} differ along K.")
    a, b = _fit_depth(a, b)
    data = cube.product(a.data, b.data)
    static = (*map(max, a.static[:-2], b.static[:-2]), a.static[-2], b.static[-1])
    junk = spread([a, b], lambda left, right: left.any(-1, keepdim=True) | right.any(-2, keepdim=True))
    result = Tile(data, static, junk)
    if extend_params:
        result = _finished(result, **extend_params)
    result.data = result.data.to(dtype)
    return result


def _transposed(x: Tile) -> Tile:
    return Tile(x.data.mT, (*x.static[:-2], x.static[-1], x.static[-2]), spread([x], lambda mask: mask.mT))


def _fit_depth(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """The first operand decides how deep the sum goes."""
    depth, there = a.data.shape[-1], b.data.shape[-2]
    fix = "give both operands the same valid size along K."
    if depth > there and not a.junk and not a.data[..., there:].any():
        warn("padding", "zeros are multiplied by the second operand's padding, which may hold NaN on the chip.", fix)
        a, depth = fitted(a, (*a.data.shape[:-1], there), "", ""), there
    return a, fitted(b, (*b.data.shape[:-2], depth, b.data.shape[-1]), "this matmul takes", fix)


def _finished(
    result: Tile,
    bias_tensor: Tile | None = None,
    scale_tensor: Tile | None = None,
    scale: float = 0.0,
    relu_type: Any = pypto.ReLuType.NO_RELU,
    trans_mode: Any = pypto.TransMode.CAST_NONE,
) -> Tile:
    """What the chip does to the sum on its way out: bias, relu, then the scale that dequantises."""
    if trans_mode != pypto.TransMode.CAST_NONE:
        raise refusal("matmul's trans_mode", f"{ONLY_ON_950} Leave it out to multiply in full fp32.")
    if bias_tensor is not None:
        result = pointwise(torch.add, result, bias_tensor)
    if relu_type != pypto.ReLuType.NO_RELU:
        result = pointwise(torch.relu, result)
    if scale:
        result = pointwise(_scaled, result, torch.tensor(scale, dtype=torch.float32, device="cpu").view(torch.int32))
    elif scale_tensor is not None:  # an fp32 in the low half of each 64-bit word
        result = pointwise(lambda x, bits: _scaled(x, bits.view(torch.int64).int()), result, scale_tensor)
    return result


def _scaled(sums: torch.Tensor, scale_bits: torch.Tensor) -> torch.Tensor:
    return sums * (scale_bits & ~0x1FFF).view(torch.float32)  # the chip keeps 10 bits of a scale's fraction


def _check_limits(a: Tile, b: Tile) -> None:
    for operand in (a, b):
        stored = (operand if operand.view_of is None else operand.view_of).static[-1]
        if stored > chip.MATMUL_LAST_AXIS and operand.format == pypto.TileOpFormat.TILEOP_ND:
            problem = f"an operand's last axis in memory is {stored:,}, past the limit of {chip.MATMUL_LAST_AXIS:,}."
            warn("matmul-axis", problem, "store it transposed, or split it on the host.")


@operation("experimental.transposed_batchmatmul")
def transposed_batchmatmul(a: Tile, b: Tile, out_dtype: Any) -> Tile:
    """[M, batch, K] by [batch, K, N] gives [M, batch, N]."""

    def swapped(x: Tile) -> Tile:
        return rearranged(x, lambda data: data.transpose(0, 1))

    return swapped(matmul(swapped(a), b, out_dtype))
