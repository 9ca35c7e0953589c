"""The README's exercise: the squared ReLU, in place of the plain one."""

EDITS = {
    "spec.py": {'"relu": F.relu': '"relu": lambda u: F.relu(u) ** 2'},
    "formulas.py": {
        "return pypto.maximum(x, 0.0)\n": "return pypto.maximum(x, 0.0) * x\n",
        "pypto.where(pypto.gt(x, 0.0), 1.0, 0.0)": "pypto.maximum(x, 0.0) * 2.0",
    },
}
