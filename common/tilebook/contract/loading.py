"""Imports a sample's files as a package, so that they can import each other and collide with no other's."""

import importlib.machinery
import importlib.util
import os
import sys
import threading
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from tilebook.contract import layout

_lock = threading.RLock()


def import_file(path: Path) -> ModuleType:
    path = path.resolve()
    with _lock:
        name = _module_name(path)
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def adopt_script(names: dict[str, Any]) -> None:
    """If these globals are those of a sample's file, run as a script, give it its package (PEP 366)."""
    if names.get("__name__") == "__main__" and names.get("__file__") and not names.get("__package__"):
        path = Path(names["__file__"]).resolve()
        if layout.is_sample(layout.sample_of(path)):
            names["__package__"] = _module_name(path).rpartition(".")[0]


def _module_name(path: Path) -> str:
    """Also makes the package. The running script is not loaded a second time, which would double its kernels."""
    folder = layout.sample_of(path)
    package = _package(f"tilebook_sample_{zlib.crc32(os.fsencode(folder)):08x}", folder)
    if path.parent != folder:
        package = _package(f"{package}.{path.parent.name}", path.parent)
    name, script = f"{package}.{path.stem.replace('.', '_')}", getattr(sys.modules["__main__"], "__file__", None)
    if script and Path(script).resolve() == path:
        sys.modules.setdefault(name, sys.modules["__main__"])
    return name


def _package(name: str, folder: Path) -> str:
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        sys.modules[name].__path__ = [str(folder)]
    return name
