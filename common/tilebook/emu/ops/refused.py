"""What emu leaves out. Each is refused by name, before it can touch PyPTO's own state."""

import inspect
from typing import Any

import pypto

from tilebook.emu.faults import here
from tilebook.emu.tile import OPERATIONS
from tilebook.errors import UnsupportedError


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"{here()}: emu does not run {what}. Use `--run_mode sim` or an NPU for this kernel.")


def _refuse(name: str) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise refusal(f"pypto.{name}")

    OPERATIONS.setdefault(name, refuse)


for _name in ("conv", "set_conv_tile_shapes", "get_conv_tile_shapes", "scaled_mm"):
    _refuse(_name)
for _family in ("distributed", "experimental"):
    _module = getattr(pypto, _family)
    for _name, _function in inspect.getmembers(_module, inspect.isfunction):
        # The operation options are settings that many kernels begin with, not operations.
        if _function.__module__ == _module.__name__ and _name[0] != "_" and not _name.endswith("operation_options"):
            _refuse(f"{_family}.{_name}")
