"""The README's exercise: scores that are capped at 5."""

EDITS = {
    "spec.py": {"weights = scores.masked_fill": "weights = scores.clamp(max=5).masked_fill"},
    "mine.py": {"scores = scores * scale": "scores = pypto.minimum(scores * scale, 5.0)"},
}
