"""The names that PyPTO's later releases added, so that a fault can say which release a kernel needs."""

CANN_9_1, MASTER = "PyPTO 9.1.0, which comes with CANN 9.1", "PyPTO's master branch, newer than 9.1.0"

NAMES = {
    **dict.fromkeys(
        (
            *("erf", "erfc", "tanh", "sinh", "cosh", "tan", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
            *("argmax", "argmin", "permute", "cumprod", "floor_div", "axpy_", "index_add_ub", "index_add__ub"),
            *("quantize", "dequantize", "atomic_add", "PrecisionType", "TopKAlgo"),
            *("interleave", "deinterleave", "quant_mx", "uniform", "normal"),
            *("experimental.online_softmax", "experimental.online_softmax_update"),
        ),
        CANN_9_1,
    ),
    **dict.fromkeys(("jit", "isnan", "pack", "unpack"), MASTER),
}
