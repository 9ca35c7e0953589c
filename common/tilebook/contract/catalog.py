"""Finds samples on disk and loads their files. A sample is any folder that holds a spec.py."""

import difflib
import functools
import importlib.util
import os
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tilebook.errors import SetupError

if TYPE_CHECKING:
    from tilebook.contract.operator import Operator

PATH_VARIABLE = "TILEBOOK_PATH"

_import_lock = threading.RLock()


def shipped_folder() -> Path:
    """Where our samples are: inside the package when it came from a wheel, else at the checkout's root."""
    package = Path(__file__).resolve().parents[1]
    return package / "samples" if (package / "samples").is_dir() else package.parents[1] / "samples"


def samples_in(parent: Path) -> list[Path]:
    """`parent` if it is a sample, else the samples directly inside it."""
    if (parent / "spec.py").is_file():
        return [parent.resolve()]
    return sorted(spec.parent.resolve() for spec in parent.glob("*/spec.py") if not spec.parent.name.startswith("."))


def all_samples() -> list[Path]:
    """The shipped samples, then those in the folders that TILEBOOK_PATH lists."""
    extra = [Path(entry).expanduser() for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep) if entry]
    return list(dict.fromkeys(folder for parent in (shipped_folder(), *extra) for folder in samples_in(parent)))


def resolve(name: str) -> list[tuple[Path, str | None]]:
    """The samples that a NAME or DIR on the command line means, each with the one operator named, if any."""
    path = Path(name).expanduser()
    if path.is_file():
        path = path.parent
    if path.is_dir() and (found := samples_in(path)):
        return [(folder, None) for folder in found]
    samples = all_samples()
    for folder in samples:
        if folder.name == name:
            return [(folder, None)]
    known = [folder.name for folder in samples]
    for folder in samples:
        names = [operator.name for operator in operators(folder)]
        if name in names:
            return [(folder, name)]
        known += names
    known = list(dict.fromkeys(known))
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, n=1))
    raise SetupError(
        f"{name!r} is no sample, no operator and no folder with a spec.py.{guess} Known: {', '.join(known)}."
    )


def select(name: str) -> list["Operator"]:
    """The operators that a NAME or DIR means."""
    return [op for folder, only in resolve(name) for op in operators(folder) if only in (None, op.name)]


@functools.cache
def shipped(sample: str, name: str | None = None) -> "Operator":
    """One of our own operators, whatever the current folder holds."""
    return next(op for op in operators(shipped_folder() / sample) if op.name == (name or sample))


def operators(folder: Path) -> list["Operator"]:
    from tilebook.contract.operator import Operator

    folder = folder.resolve()
    found = [value for value in vars(import_file(folder / "spec.py")).values() if isinstance(value, Operator)]
    if not found:
        raise SetupError(f"{folder / 'spec.py'} declares no operator. Assign a tilebook.spec.Operator to a name there.")
    for operator in found:
        operator.name, operator.folder = operator.name or folder.name, folder
    if len({operator.name for operator in found}) < len(found):
        raise SetupError(f"{folder / 'spec.py'} declares several operators: give each its own `name`.")
    return found


def kernel_file(folder: Path, cuda: bool = False) -> Path | None:
    """The sample's PyPTO or Triton file. After `cp -r` it still has its old name, and is found all the same."""
    named = folder / f"{folder.name}{'_cuda' if cuda else ''}.py"
    if named.is_file():
        return named
    files = [path for path in sorted(folder.glob("*.py")) if path.stem.endswith("_cuda") == cuda]
    return next((path for path in files if b"\ndef launch" in path.read_bytes()), None)


@functools.cache
def launcher(operator: "Operator", cuda: bool = False) -> Callable[..., None]:
    """The sample's `launch_<name>`, else its `launch`. It fills the outputs: launch(*outputs, *arguments)."""
    path = kernel_file(operator.folder, cuda)
    if path is None:
        kind, suffix = ("Triton", "_cuda") if cuda else ("PyPTO", "")
        raise SetupError(
            f"{operator.name} has no {kind} kernel. Add {operator.folder / operator.folder.name}{suffix}.py."
        )
    module = import_file(path)
    function = getattr(module, f"launch_{operator.name}", None) or getattr(module, "launch", None)
    if function is None:
        raise SetupError(f"{path} must define launch_{operator.name}() or launch().")
    return function


def import_file(path: Path) -> ModuleType:
    """Import a file once, under a name made from its path, so that two samples' spec.py never collide."""
    path = path.resolve()
    script = sys.modules["__main__"]
    if getattr(script, "__file__", None) and Path(str(script.__file__)).resolve() == path:
        return script
    name = f"tilebook_sample_{zlib.crc32(os.fsencode(path)):08x}_{path.stem.replace('.', '_')}"
    with _import_lock:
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
