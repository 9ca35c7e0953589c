"""The names that PyPTO's later releases added, so that a fault can say which release a kernel needs."""

from tilebook.environment import versions

CANN_9_1, MASTER = "PyPTO 9.1.0, which comes with CANN 9.1", "PyPTO's master branch, newer than 9.1.0"
WHEEL, FIRST = "PyPTO 0.2.0", "PyPTO 0.1"
INSTALLED = CANN_9_1 if versions.in_use() is versions.V9_1 else WHEEL

NAMES = {
    **dict.fromkeys(
        (
            *("erf", "erfc", "tanh", "sinh", "cosh", "tan", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
            *("argmax", "argmin", "permute", "cumprod", "floor_div", "axpy_", "index_add_ub", "index_add__ub"),
            *("quantize", "dequantize", "atomic_add", "PrecisionType", "TopKAlgo", "error"),
            *("interleave", "deinterleave", "quant_mx", "uniform", "normal"),
            *("experimental.online_softmax", "experimental.online_softmax_update"),
        ),
        CANN_9_1,
    ),
    **dict.fromkeys(("jit", "isnan", "pack", "unpack"), MASTER),
}
LACKING = {name: release for name, release in NAMES.items() if release != INSTALLED}
