"""The README's exercise: a temperature of 2."""

EDITS = {
    "spec.py": {"F.cross_entropy(logits, target": "F.cross_entropy(logits / 2, target"},
    "mine.py": {"largests - picked +": "largests - picked / 2 +", "(sums, piece, -1)": "(sums, piece * 0.5, -1)"},
    "mine_backward.py": {
        "exp(piece - largest)": "exp(piece * 0.5 - largest)",
        "(step))) * grad": "(step))) * grad * 0.5",
    },
}
