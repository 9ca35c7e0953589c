"""The README's exercise: DeepSeek's router, which scales the weights by 2.5."""

EDITS = {
    "spec.py": {
        "return shares, ids": "return 2.5 * shares, ids",
        "return weights.to(": "return (2.5 * weights).to(",
        "grad_weights.float())": "2.5 * grad_weights.float())",
    },
    "mine.py": {"shares = powers / total": "shares = powers / total * 2.5"},
}
