"""The README's exercise: YaRN, which also scales what it turns."""

EDITS = {
    "spec.py": {
        "torch.stack([a * cos + b * other_sin, b * cos + a * sin],": (
            "1.25 * torch.stack([a * cos + b * other_sin, b * cos + a * sin],"
        )
    },
    "mine.py": {"a * c - b * s, b * c + a * s": "(a * c - b * s) * 1.25, (b * c + a * s) * 1.25"},
}
