"""Finds samples on disk and loads their files. A sample is any folder that holds a spec.py."""

import copy
import difflib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tilebook.contract.loading import import_file
from tilebook.errors import NoKernelError, SetupError

if TYPE_CHECKING:
    from tilebook.contract.operator import Operator

PATH_VARIABLE = "TILEBOOK_PATH"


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
    """The operators that a NAME or DIR means. If it is a file, they launch from that one."""
    file = named_file(name)
    return [op for folder, only in resolve(name) for op in operators(folder, file) if only in (None, op.name)]


@functools.cache
def shipped(sample: str, name: str | None = None) -> "Operator":
    """One of our own operators, whatever the current folder holds."""
    return next(op for op in operators(shipped_folder() / sample) if op.name == (name or sample))


def operators(folder: Path, file: Path | None = None) -> list["Operator"]:
    """With a `file`, they launch from it in place of the sample's own file of that kind."""
    from tilebook.contract.operator import Operator

    folder = folder.resolve()
    if not (folder / "spec.py").is_file():
        raise SetupError(
            f"{folder} has no spec.py, which says what its kernels must compute. `tilebook new` makes one."
        )
    found = [value for value in vars(import_file(folder / "spec.py")).values() if isinstance(value, Operator)]
    if not found:
        raise SetupError(f"{folder / 'spec.py'} declares no operator. Assign a tilebook.spec.Operator to a name there.")
    for operator in found:
        operator.name, operator.folder = operator.name or folder.name, folder
    if len({operator.name for operator in found}) < len(found):
        raise SetupError(f"{folder / 'spec.py'} declares several operators: give each its own `name`.")
    if file and file != kernel_file(folder, *kind_of(file)):
        found = list(map(copy.copy, found))
        for operator in found:
            operator.file = file
    return found


def named_file(name: str) -> Path | None:
    """The kernel file that a NAME or DIR is, if it is one."""
    path = Path(name).expanduser()
    return path.resolve() if path.is_file() and path.suffix == ".py" and path.name != "spec.py" else None


def kind_of(path: Path) -> tuple[bool, bool]:
    """Whether a sample's file is a Triton one, and whether a backward one, by its name."""
    words = path.stem.removeprefix(path.parent.name).split("_")[1:]
    return "cuda" in words, "backward" in words


def kernel_file(folder: Path, cuda: bool = False, backward: bool = False) -> Path | None:
    """The sample's file of that kind. After `cp -r` it still has its old name, and is found all the same."""
    named = folder / f"{folder.name}{'_backward' * backward}{'_cuda' * cuda}.py"
    if named.is_file():
        return named
    files = [path for path in sorted(folder.glob("*.py")) if kind_of(path) == (cuda, backward)]
    launching = [path for path in files if b"\ndef launch" in path.read_bytes()]
    return min(launching, key=lambda path: len(path.name), default=None)  # softmax.py, not softmax_v2.py


def files_of(folder: Path, cuda: bool = True) -> list[Path]:
    """The sample's spec and kernel files, and the siblings that they import."""
    kinds = [(triton, backward) for triton in (False, True)[: 1 + cuda] for backward in (False, True)]
    files = [folder / "spec.py", *filter(None, (kernel_file(folder, *kind) for kind in kinds))]
    for file in files:  # which grows
        imports = re.findall(rb"^\s*from \.(?:(\w+) import| import ([\w, ]+))", file.read_bytes(), re.MULTILINE)
        for name in re.findall(rb"\w+", b" ".join(b"".join(each) for each in imports)):
            if (sibling := folder / f"{name.decode()}.py").is_file() and sibling not in files:
                files.append(sibling)
    return files


def file_of(operator: "Operator", cuda: bool = False) -> Path | None:
    """The file that the operator's launch comes from."""
    if operator.file and kind_of(operator.file) == (cuda, operator.is_backward):
        return operator.file
    return kernel_file(operator.folder, cuda, operator.is_backward)


@functools.cache
def launcher(operator: "Operator", cuda: bool = False) -> Callable[..., None]:
    """Fills the outputs: launch(*outputs, *arguments)."""
    return operator.adapt(entry_function(operator, cuda))


def entry_function(operator: "Operator", cuda: bool = False) -> Callable[..., None]:
    """The sample's `launch_<name>`, else its `launch`."""
    path = file_of(operator, cuda)
    if path is None:
        missing = f"{operator.folder / operator.folder.name}{'_backward' * operator.is_backward}{'_cuda' * cuda}.py"
        if cuda:
            raise NoKernelError(
                f"{operator.name} has no Triton kernel, which a GPU needs. Use NPU or CPU tensors, or add {missing}."
            )
        raise NoKernelError(f"{operator.name} has no PyPTO kernel. Add {missing}.")
    own = f"{operator.entry}_{operator.name.removesuffix('_backward' * operator.is_backward)}"
    module = import_file(path)
    function = getattr(module, own, None) or getattr(module, operator.entry, None)
    if function is None:
        raise SetupError(f"{path} must define {own}() or {operator.entry}().")
    return function
