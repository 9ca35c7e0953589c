"""The README's exercise: experts with the squared ReLU, in place of SiLU."""

EDITS = {
    "spec.py": {"F.silu(gate) * up": "F.relu(gate) ** 2 * up"},
    "mine.py": {"g / (pypto.exp(g * -1.0) + 1.0) * u": "pypto.maximum(g, 0.0) * g * u"},
}
