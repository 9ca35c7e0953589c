"""Arithmetic in fp32: loads that widen, and the GPU's own exp and 1 / x without Triton's guards round them."""

from tilebook.cuda.toolchain import INTERPRETED, tl, triton

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(pointers, mask, other).to(tl.float32)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions. tl.exp spends three more on results below 1e-38, which this flushes to zero."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 1 ULP. A division spends more on divisors near the ends of fp32's range."""
    if INTERPRETED:
        return 1.0 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
