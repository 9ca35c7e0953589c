"""The README's exercise: a scale for each channel."""

EDITS = {
    "spec.py": {
        "torch.where(x > 0, 1, along_channels(weight, x))": "along_channels(weight, x)",
        "F.prelu(x[None], weight)[0] if x.dim() == 1 else F.prelu(x, weight)": "reference(x, weight)",
    },
    "mine.py": {"pypto.where(pypto.gt(x, 0.0), x, x * slope)": "x * slope"},
    "mine_backward.py": {
        "        positive = pypto.gt(block, 0.0)\n": "",
        "pypto.where(positive, upstream, upstream * to_fp32(slope))": "upstream * to_fp32(slope)",
        "pypto.where(positive, 0.0, upstream * block)": "upstream * block",
    },
}
FAST_FOLLOWS = True
