"""The README's exercise: scores that are capped at 5."""

EDITS = {
    "spec.py": {"scale_of(q, scale), k)": "scale_of(q, scale), k).clamp(max=5)"},
    "mine.py": {"scores = scores * scale": "scores = pypto.minimum(scores * scale, 5.0)"},
}
