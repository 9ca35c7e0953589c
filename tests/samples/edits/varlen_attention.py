"""The README's exercise: scores that are capped at 5."""

EDITS = {
    "spec.py": {"for_each_head(k, q))\n    return scores": "for_each_head(k, q)).clamp(max=5)\n    return scores"},
    "mine.py": {"scores = scores * scale": "scores = pypto.minimum(scores * scale, 5.0)"},
    "mine_backward.py": {
        "scores = scores * scale": "free, scores = pypto.lt(scores * scale, 5.0), pypto.minimum(scores * scale, 5.0)",
        "weights * (grad_weights - deltas)": "pypto.where(free, weights * (grad_weights - deltas), 0.0)",
    },
}
