"""The README's exercise: Gemma's norm."""

EDITS = {
    "spec.py": {".to(x.dtype) * weight": ".to(x.dtype) * (1 + weight)"},
    "layers.py": {"* on_each_row(row_of(weights, layer), x)": "* (on_each_row(row_of(weights, layer), x) + 1.0)"},
}
