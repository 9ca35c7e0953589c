"""The README's exercise: Gemma's norm, which multiplies by 1 + weight."""

EDITS = {
    "spec.py": {"x.shape[-1:], weight, eps)": "x.shape[-1:], 1 + weight, eps)"},
    "mine.py": {"* to_fp32(weight)": "* (to_fp32(weight) + 1.0)"},
    "mine_backward.py": {"* to_fp32(weight)": "* (to_fp32(weight) + 1.0)"},
}
