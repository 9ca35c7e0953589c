"""Imports a sample's files as a package, so that they can import each other and collide with no other's."""

import importlib.machinery
import importlib.util
import os
import sys
import threading
import traceback
import zlib
from pathlib import Path
from types import ModuleType

_lock = threading.RLock()


def import_file(path: Path) -> ModuleType:
    path = path.resolve()
    with _lock:
        name = _module_name(path)
        if _script() == path:
            return sys.modules.setdefault(name, sys.modules["__main__"])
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


def adopt_script() -> None:
    """If the running script is a sample's file, make it part of that package. Python gives a script none."""
    # A profiler runs the script in globals of its own, which are on the stack but not in sys.modules.
    running = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
    for names in vars(sys.modules["__main__"]), *running:
        if names.get("__name__") != "__main__" or names.get("__package__") or not names.get("__file__"):
            continue
        path = Path(names["__file__"]).resolve()
        if (path.parent / "spec.py").is_file():
            names["__package__"] = _module_name(path).rpartition(".")[0]
            if _script() == path:
                import_file(path)


def _script() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file).resolve() if file else None


def _module_name(path: Path) -> str:
    """Also makes the package."""
    package = f"tilebook_sample_{zlib.crc32(os.fsencode(path.parent)):08x}"
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(package, None, is_package=True)
        )
        sys.modules[package].__path__ = [str(path.parent)]
    return f"{package}.{path.stem.replace('.', '_')}"
