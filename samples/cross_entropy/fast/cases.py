"""Inputs that take the paths in this folder. The check holds the plain kernels to them too."""

from torch import bfloat16, float32

from tilebook.spec import Case

CASES = [
    Case("pixels", (2, 21, 9, 37), quick=True),
    Case("further_axes", (3, 4001, 7, 13), reduction="none", dtypes=(bfloat16, float32), quick=True, compiled=False),
]
