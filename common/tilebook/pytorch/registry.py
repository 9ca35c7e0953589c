"""Gives each operator that the catalog finds one name, which is the same in tilebook.ops and torch.ops.tilebook."""

import keyword
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from tilebook.contract import catalog
from tilebook.contract.operator import Operator
from tilebook.errors import SetupError
from tilebook.pytorch.function import make_function
from tilebook.pytorch.library import NAMESPACE

# A name that is taken is never given out again, so a copy of a sample replaces nothing.
functions: dict[str, Callable[..., Any]] = {}
_of_operator: dict[Operator, Callable[..., Any]] = {}
_lock = threading.RLock()
_RESERVED = {"Plan", "load", "track"}  # what else tilebook.ops has


def function(operator: Operator) -> Callable[..., Any]:
    with _lock:
        if operator not in _of_operator:
            registered = getattr(torch.ops, NAMESPACE)
            names = map(identifier, _names(operator))
            name = next(name for name in names if name not in _RESERVED and not hasattr(registered, name))
            functions[name] = _of_operator[operator] = make_function(operator, name)
        return _of_operator[operator]


class Broken:
    """Takes the place of a shipped operator whose sample did not load, so that only its own users are stopped."""

    def __init__(self, name: str, folder: Path, error: BaseException) -> None:
        self._message, self._cause = f"{name} cannot run, as the sample {folder} did not load: {error!r}.", error

    @property
    def operator(self) -> Operator:
        raise SetupError(f"{self._message} Undo your edits to it, or install tilebook again.") from self._cause

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self.operator


def shipped(sample: str, name: str | None = None) -> Callable[..., Any]:
    try:
        return function(catalog.shipped(sample, name))
    except (Exception, SystemExit) as error:  # readers edit the samples where they lie
        _RESERVED.add(name or sample)
        return Broken(name or sample, catalog.shipped_folder() / sample, error)


def discover() -> dict[Path, BaseException]:
    """Register every sample in samples/ and on TILEBOOK_PATH. Returns those that are broken, with the reason."""
    broken: dict[Path, BaseException] = {}
    for folder in catalog.all_samples():
        try:
            for operator in catalog.operators(folder):
                function(operator)
        except (Exception, SystemExit) as error:  # a spec is anyone's code, and must not take the others down
            broken[folder] = error
    return broken


def identifier(name: str) -> str:
    """A folder may be called `my-op` or `2d`; an op may not."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"op_{name}"


def _names(operator: Operator) -> Iterable[str]:
    yield operator.name
    if operator.name != operator.folder.name:
        yield f"{operator.folder.name}_{operator.name}"
    # From the path, not a counter: torch.compile's cache on disk knows an op by its name alone.
    yield f"{operator.name}_{zlib.crc32(os.fsencode(operator.folder)):08x}"
