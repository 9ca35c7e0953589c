"""The README's exercise: the quick GELU in SiLU's place."""

QUICK = "return x * torch.sigmoid(1.702 * x)"
EDITS = {
    "spec.py": {"return x * torch.sigmoid(x)": QUICK, "return F.silu(x)": QUICK},
    "mine.py": {"x / (pypto.exp(x * -1.0) + 1.0)": "x / (pypto.exp(x * -1.702) + 1.0)"},
    "mine_backward.py": {
        "divisor = pypto.exp(x * -1.0) + 1.0": "divisor = pypto.exp(x * -1.702) + 1.0",
        "(x - y + 1.0) / divisor": "(x - y + 1 / 1.702) / divisor * 1.702",
    },
}
FAST_FOLLOWS = True
