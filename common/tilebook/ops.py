"""The operators as PyTorch ops. NPU tensors run PyPTO, CUDA tensors Triton, and CPU tensors the PyPTO kernel in emu.

Every sample in samples/ or on TILEBOOK_PATH is an attribute here and in torch.ops.tilebook; `load` adds any other.
"""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tilebook.core import catalog
from tilebook.core.record import track
from tilebook.pytorch.plan import Plan
from tilebook.pytorch.registry import Registry, identifier

__all__ = ["Plan", "ffn", "geglu", "gelu", "linspace", "load", "prelu", "silu", "softmax", "swiglu", "track"]

_registry = Registry(globals())

# These take their names first, so that no copy of a sample can, wherever it lies and whatever it is called.
silu = _registry.function(catalog.shipped("activation", "silu"))
gelu = _registry.function(catalog.shipped("activation", "gelu"))
swiglu = _registry.function(catalog.shipped("activation", "swiglu"))
geglu = _registry.function(catalog.shipped("activation", "geglu"))
softmax = _registry.function(catalog.shipped("softmax"))
prelu = _registry.function(catalog.shipped("prelu"))
linspace = _registry.function(catalog.shipped("linspace"))
ffn = _registry.function(catalog.shipped("ffn"))


def load(sample: str | os.PathLike[str]) -> Any:
    """Register a sample, given by folder or by name, and return its function.

    For a sample with several operators, returns a namespace of functions: `load("my_activation").silu`.
    """
    operators = catalog.select(os.fspath(sample))
    if len(operators) == 1:
        return _registry.function(operators[0])
    return SimpleNamespace(**{identifier(operator.name): _registry.function(operator) for operator in operators})


def __getattr__(name: str) -> Callable[..., Any]:
    """Look again: the sample may be new, or TILEBOOK_PATH may have changed."""
    broken = {} if name.startswith("_") else _registry.discover()
    if name in globals():
        return globals()[name]
    reasons = "".join(f" The sample {folder} did not load: {error!r}." for folder, error in broken.items())
    cause = next((error for folder, error in broken.items() if identifier(folder.name) == name), None)
    raise AttributeError(
        f"tilebook.ops has no operator {name!r}.{reasons or ' For a sample of your own, call ops.load(FOLDER).'}"
    ) from cause


# Now, and not on first use: torch.compile cannot trace a registration, and torch.ops has no hook for one.
_registry.discover()
