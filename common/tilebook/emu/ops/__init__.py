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
    later,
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
    """Those that stand in for PyPTO's functions. Tile and pypto.tensor call the rest, or this release lacks them."""
    methods = ("tensor", "Tensor.move", "Tensor.__getitem__", "Tensor.__setitem__")
    return {name: ours for name, ours in OPERATIONS.items() if name not in methods and name not in releases.LACKING}
