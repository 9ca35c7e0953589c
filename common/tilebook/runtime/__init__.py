"""The one path of every call, and a Backend for each run mode. Importing this package loads no torch."""

import functools
import glob
import importlib
import os
from typing import TYPE_CHECKING

from tilebook.environment.imports import import_pypto, import_torch

if TYPE_CHECKING:
    from tilebook.runtime.backend import Backend

# Each mode is a module here, with a BACKEND. Beside it is the import that says why that module would not load.
_MODES = {"npu": import_pypto, "sim": import_pypto, "emu": import_pypto, "cuda": import_torch}
MODES = tuple(_MODES)


def default_mode() -> str:
    """`npu` on what looks like an NPU box, even a broken one: dropping to the host would make a smoke test lie."""
    return "npu" if os.environ.get("ASCEND_HOME_PATH") or glob.glob("/dev/davinci*") else "sim"


@functools.cache
def backend_for(mode: str) -> "Backend":
    """Loaded on demand: the CUDA path must work without pypto, and the Ascend path without Triton."""
    import_torch()
    _MODES[mode]()
    return importlib.import_module(f"{__name__}.{mode}").BACKEND


def is_cuda(mode: str | None) -> bool:
    """Whether the mode runs a sample's Triton files. Cases can be chosen by this without loading the mode."""
    return mode == "cuda"
