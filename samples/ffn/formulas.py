"""What the block computes between its products, and the derivatives. All of it is on fp32 tiles."""

import pypto

# The tanh GELU of GPT-2 and Gemma is x * sigmoid(LINEAR * x + CUBIC * x³).
LINEAR, CUBIC = 1.59576912, 0.0713548163


def activate(x: pypto.Tensor, name: str) -> pypto.Tensor:
    # EDIT: the activations.
    if name == "relu":
        return pypto.maximum(x, 0.0)
    if name == "silu":
        return x / (pypto.exp(x * -1.0) + 1.0)
    if name == "gelu_tanh":
        return x / (pypto.exp((x * x * -CUBIC - LINEAR) * x) + 1.0)
    # x * Φ(x) = max(x, 0) - |x| * Φ(-|x|), in which nothing cancels. The minimum keeps inf * 0 away from +inf.
    size = pypto.abs(pypto.minimum(x, 15.0))
    return pypto.maximum(x, 0.0) - pypto.exp(x * x * -0.5) * tail_ratio(pypto.minimum(size, 15.0)) * size


def slope(x: pypto.Tensor, name: str) -> pypto.Tensor:
    """The derivative of `activate`."""
    # EDIT: the slopes.
    if name == "relu":
        return pypto.where(pypto.gt(x, 0.0), 1.0, 0.0)
    x = pypto.maximum(pypto.minimum(x, 100.0), -100.0)  # it is 0 or 1 by then, and no power overflows
    if name == "gelu":  # Φ(x) + x * Φ'(x)
        bell = pypto.exp(x * x * -0.5)
        tail = bell * tail_ratio(pypto.abs(x))
        return pypto.where(pypto.gt(x, 0.0), tail * -1.0 + 1.0, tail) + bell * x * 0.39894228
    z = x if name == "silu" else (x * x * CUBIC + LINEAR) * x
    x_times_dz = x if name == "silu" else (x * x * (3 * CUBIC) + LINEAR) * x
    sigmoid = (z * 0.0 + 1.0) / (pypto.exp(z * -1.0) + 1.0)  # the chip's reciprocal is too coarse
    return sigmoid * ((sigmoid * -1.0 + 1.0) * x_times_dz + 1.0)


def tail_ratio(a: pypto.Tensor) -> pypto.Tensor:
    """Φ(-a) / exp(-a²/2), as PyPTO 0.2.0 has no erf. A minimax fit on [0, 13.5], good to 4e-7 relative."""
    above = ((a * 0.398892331 + 2.80542146) * a + 8.51214188) * a + 11.7891883
    return above / ((((a + 7.02716842) * a + 22.4185597) * a + 35.8366905) * a + 23.5783852)


def row_mean(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.sum(x, -1, True) / float(x.shape[1])


def normalise(x: pypto.Tensor, eps: float) -> tuple[pypto.Tensor, pypto.Tensor]:
    """LayerNorm before its weight, and the deviation that each row was divided by."""
    centred = x - row_mean(x)
    centred = centred - row_mean(centred)  # takes out the rounding error of a large mean
    size = pypto.maximum(pypto.amax(pypto.abs(centred), -1, True), 1.0)  # so that no square overflows
    centred = centred / size
    deviation = pypto.sqrt(row_mean(centred * centred) + (size * 0.0 + eps) / size / size)  # rsqrt is too coarse
    return centred / deviation, deviation * size


def fp16_scale(h: pypto.Tensor) -> pypto.Tensor:
    """What to divide each row by to bring it within 2¹⁵. For most rows that is 1."""
    return pypto.maximum(pypto.amax(pypto.abs(h), -1, True) * 2.0**-15, 1.0)
