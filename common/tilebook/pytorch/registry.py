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

from tilebook.core import catalog
from tilebook.core.contract import Operator
from tilebook.pytorch.function import make_function
from tilebook.pytorch.library import NAMESPACE


class Registry:
    """Adds functions to `namespace`. A name that is taken is never given out again, so a copy replaces nothing."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._functions: dict[Operator, Callable[..., Any]] = {}
        self._lock = threading.RLock()

    def function(self, operator: Operator) -> Callable[..., Any]:
        with self._lock:
            if operator not in self._functions:
                name = self._free_name(_names(operator))
                self._namespace[name] = self._functions[operator] = make_function(operator, name)
            return self._functions[operator]

    def _free_name(self, candidates: Iterable[str]) -> str:
        registered = getattr(torch.ops, NAMESPACE)
        return next(
            name
            for name in map(identifier, candidates)
            if name not in self._namespace and not hasattr(registered, name)
        )

    def discover(self) -> dict[Path, BaseException]:
        """Register every sample in samples/ and on TILEBOOK_PATH. Returns those that are broken, with the reason."""
        broken: dict[Path, BaseException] = {}
        for folder in catalog.all_samples():
            try:
                for operator in catalog.operators(folder):
                    self.function(operator)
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
