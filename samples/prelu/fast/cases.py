"""Inputs that take the path in this folder. The check holds the plain kernels to them too."""

from tilebook.spec import Case

CASES = [
    Case("wide_rows", (70, 600), x=lambda x: x.repeat(1, 2)[:, 9:609], quick=True, compiled=False),
    Case("many_tiles", (300, 3, 2), x=lambda x: x.repeat(1, 1, 2)[..., 1:3]),
    Case("sliced_long_rows", (2, 110_001), x=lambda x: x.repeat(1, 2)[:, 3:110_004], quick=True, compiled=False),
    Case("one_weight_sliced", (9, 50), x=lambda x: x[:, 3:40], weight=[0.3]),
]
