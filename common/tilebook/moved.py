"""Keeps modules importable under the names that an earlier release gave them."""

import importlib
import importlib.abc
import importlib.machinery
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Each old module, with those that hold its contents.
_MOVED = {
    **{f"core.{name}": [f"contract.{name}"] for name in ("arguments", "catalog", "dtypes")},
    **{f"core.{name}": [f"runtime.{name}"] for name in ("call", "layout", "record")},
    **{f"tuning.{name}": [f"tiling.{name}"] for name in ("choice", "space", "store")},
    **{f"tuning.{name}": [f"tune.{name}"] for name in ("search", "trial", "tuner")},
    "core": [],
    "tuning": [],
    "core.contract": ["contract.operator"],
    "core.device_id": ["environment.devices"],
    "core.folders": ["environment.folders"],
    "check.precision": ["contract.precision", "contract.bounds"],
    "ascend.chip": ["tiling.chip"],
    "cuda.backend": ["runtime.cuda"],
    "cuda.formulas": ["legacy.cuda_formulas"],
    "cuda.bench": ["bench.cuda"],
    **{f"emu.{name}": [f"hosting.{name}"] for name in ("cost_model", "graphs", "language", "later", "standin")},
    **{
        f"emu.standin.{name}": [f"hosting.standin.{name}"]
        for name in ("arithmetic", "npu", "operators", "package", "streams", "tensor")
    },
}
# Each name that has left a module which is still there, with the module that holds it.
_MOVED_NAMES = {"tilebook.emu.host_kernels": "hosting.kernels", "tilebook.emu.host.host_kernels": "hosting.kernels"}


def names_from(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost some names."""

    def find(name: str) -> Any:
        if new := _MOVED_NAMES.get(f"{module}.{name}"):
            return getattr(importlib.import_module(f"tilebook.{new}"), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "tilebook" or inner not in _MOVED:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=any(old.startswith(f"{inner}.") for old in _MOVED))

    def exec_module(self, module: ModuleType) -> None:
        for new in _MOVED[module.__name__.partition(".")[2]]:
            contents = vars(importlib.import_module(f"tilebook.{new}"))
            vars(module).update({name: value for name, value in contents.items() if not name.startswith("_")})
