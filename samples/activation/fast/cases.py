"""Inputs that take the paths in this folder. The check holds the plain kernels to them too."""

from tilebook.spec import Case

from ..spec import GEGLU, SWIGLU, packed_halves

PACKED = [
    Case("packed_long", (2, 130_001), example=packed_halves, only="ascend", quick=True, compiled=False),
    Case("packed_wide", (3, 20_001), example=packed_halves),
]
CASES = {SWIGLU: PACKED, GEGLU: PACKED}
