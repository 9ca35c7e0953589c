"""The README's exercise: a ramp of floats that levels off at 1."""

EDITS = {
    "spec.py": {"dtype=torch.float64, device=device)": "dtype=torch.float64, device=device).clamp(max=1)"},
    "mine.py": {"from_fp32(y, out.dtype)": "from_fp32(pypto.minimum(y, 1.0), out.dtype)"},
}
