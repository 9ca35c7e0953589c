"""The operators as PyTorch ops. NPU tensors run PyPTO, CUDA tensors Triton, and CPU tensors the PyPTO kernel in emu.

Every sample in samples/ or on TILEBOOK_PATH is an attribute here and in torch.ops.tilebook; `load` adds any other.
"""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tilebook.contract import catalog as _catalog
from tilebook.contract.shipped import SAMPLES as _SAMPLES
from tilebook.pytorch import registry as _registry
from tilebook.pytorch.plan import Plan
from tilebook.runtime.record import track

_shipped = {name: _registry.shipped(sample, name) for sample, names in _SAMPLES.items() for name in names}
globals().update(_shipped)

__all__ = ["Plan", "load", "track"]
__all__ += list(_shipped)


def load(sample: str | os.PathLike[str]) -> Any:
    """Register a sample, given by folder or by name, and return its function.

    For a sample with several operators, returns a namespace of functions: `load("my_activation").silu`.
    """
    operators = _catalog.select(os.fspath(sample))
    functions = {_registry.identifier(operator.name): _registry.function(operator) for operator in operators}
    globals().update(_registry.functions)
    return SimpleNamespace(**functions) if len(operators) > 1 else functions.popitem()[1]


def __getattr__(name: str) -> Callable[..., Any]:
    """Look again: the sample may be new, or TILEBOOK_PATH may have changed."""
    broken = {} if name.startswith("_") else _registry.discover()
    if name in _registry.functions:
        return globals().setdefault(name, _registry.functions[name])
    reasons = "".join(f" The sample {folder} did not load: {error!r}." for folder, error in broken.items())
    cause = next((error for folder, error in broken.items() if _registry.identifier(folder.name) == name), None)
    raise AttributeError(
        f"tilebook.ops has no operator {name!r}.{reasons or ' For a sample of your own, call ops.load(FOLDER).'}"
    ) from cause


# Now, and not on first use: torch.compile cannot trace a registration, and torch.ops has no hook for one.
_registry.discover()
globals().update(_registry.functions)
