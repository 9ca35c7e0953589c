"""The README's exercise: the squared ReLU in SiLU's place."""

EDITS = {
    "spec.py": {"return x * torch.sigmoid(x)": "return F.relu(x) * x", "return F.silu(x)": "return F.relu(x) * x"},
    "mine.py": {"x / (pypto.exp(x * -1.0) + 1.0)": "pypto.maximum(x, 0.0) * x"},
    "mine_backward.py": {
        "    divisor = pypto.exp(x * -1.0) + 1.0\n": "    above = pypto.maximum(x, 0.0)\n",
        "y = x / divisor": "y = above * x",
        "(x - y + 1.0) / divisor": "above * 2.0",
    },
}
FAST_FOLLOWS = True
