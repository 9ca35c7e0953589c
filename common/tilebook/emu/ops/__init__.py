"""Our version of each of PyPTO's public functions. Importing a module here registers its operations."""

from collections.abc import Callable
from typing import Any

from tilebook.emu import releases
from tilebook.emu.ops import (  # noqa: F401
    casting,
    control,
    creation,
    elementwise,
    indexing,
    layout,
    matmul,
    memory,
    paged,
    reductions,
    refused,
    settings,
    views,
)
from tilebook.emu.tile import OPERATIONS

OUTSIDE_A_KERNEL = {"cond": control.keeping_its_line}


def redirected() -> dict[str, Callable[..., Any]]:
    """Those that stand in for a function of PyPTO's. The rest are called by Tile and pypto.tensor, or are new."""
    methods = ("tensor", "Tensor.move", "Tensor.__getitem__", "Tensor.__setitem__")
    return {name: ours for name, ours in OPERATIONS.items() if name not in methods and name not in releases.NAMES}
