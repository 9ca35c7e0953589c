"""PReLU's gradients for one block, whichever way a kernel walks through the tensors."""

from tilebook.cuda.arithmetic import read
from tilebook.cuda.toolchain import tl, triton

from ..prelu_cuda import rounded


@triton.jit
def gradients(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, slope: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Stores the gradient of x, unless `grad_x` is None, and returns the terms of the weight's."""
    value, grad = read(x + at, mask), read(grad_out + at, mask)
    # EDIT: the formulas.
    if grad_x is not None:
        tl.store(grad_x + at, rounded(tl.where(value > 0, grad, slope * grad), grad_x.dtype.element_ty), mask)
    return tl.where(value > 0, 0.0, value * grad)
