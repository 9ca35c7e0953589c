"""The README's exercise: a ReLU after the int8 layer."""

EDITS = {
    "spec.py": {"return y if bias is None else y + bias": "return F.relu(y if bias is None else y + bias)"},
    "mine.py": {"from_fp32(y, out.dtype)": "from_fp32(pypto.maximum(y, 0.0), out.dtype)"},
}
FAST_FOLLOWS = True
