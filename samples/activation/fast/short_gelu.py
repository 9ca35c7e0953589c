"""GELU is bound by its arithmetic, and a 16-bit result needs fewer digits, so it gets a shorter formula.

Φ(x) = sigmoid(x * q(|x|)), with a minimax fit of ours for q. Each is within one ULP wherever the result, even times a
gate's `up`, is a normal number. Further out q keeps growing, so the sigmoid stays at 0 or 1.
"""

import pypto

from ..activation import polynomial


def gelu_bf16(x: pypto.Tensor) -> pypto.Tensor:
    """Good to 3.5e-3 relative on ±13.3."""
    q = pypto.sqrt(polynomial(pypto.abs(x), (1.0, 1119.76716, -652.010295, 6958.45465))) + 28.1015728
    return x / (pypto.exp(q * x * -0.0145899307) + 1.0)


def gelu_fp16(x: pypto.Tensor) -> pypto.Tensor:
    """Good to 2.4e-4 relative on ±7.6."""
    fit = -3.0039433e-6, 9.9273563e-5, -1.30877274e-3, 8.3393743e-3, -0.020615946, -0.04899862, -0.010993707, -1.594752
    return x / (pypto.exp(polynomial(pypto.abs(x), fit) * x) + 1.0)
