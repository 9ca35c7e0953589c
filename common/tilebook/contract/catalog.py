"""Finds samples on disk and loads their files. A sample is any folder that holds a spec.py."""

import copy
import difflib
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tilebook.contract import layout
from tilebook.contract.layout import files_of as files_of
from tilebook.contract.layout import kernel_file as kernel_file
from tilebook.contract.layout import kind_of as kind_of
from tilebook.contract.loading import import_file
from tilebook.errors import NoKernelError, SetupError

if TYPE_CHECKING:
    from tilebook.contract.operator import Case, Operator

PATH_VARIABLE = "TILEBOOK_PATH"


def shipped_folder() -> Path:
    """Where our samples are: inside the package when it came from a wheel, else at the checkout's root."""
    package = Path(__file__).resolve().parents[1]
    return package / "samples" if (package / "samples").is_dir() else package.parents[1] / "samples"


def samples_in(parent: Path) -> list[Path]:
    """`parent` if it is a sample, else the samples directly inside it."""
    if layout.is_sample(parent):
        return [parent.resolve()]
    return sorted(spec.parent.resolve() for spec in parent.glob(f"[!.]*/{layout.SPEC}"))


def all_samples() -> list[Path]:
    """The shipped samples, then those in the folders that TILEBOOK_PATH lists."""
    extra = [Path(entry).expanduser() for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep) if entry]
    return list(dict.fromkeys(folder for parent in (shipped_folder(), *extra) for folder in samples_in(parent)))


def resolve(name: str) -> list[tuple[Path, str | None]]:
    """The samples that a NAME or DIR on the command line means, each with the one operator named, if any."""
    path = Path(name).expanduser()
    if path.is_file():
        path = layout.sample_of(path.absolute())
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
    """The operators that a NAME or DIR means. If it is a file, they launch from that one, and not from fast/."""
    file = named_file(name)
    found = [op for folder, only in resolve(name) for op in operators(folder, file) if only in (None, op.name)]
    return list(map(plain, found)) if file else found


@functools.cache
def shipped(sample: str, name: str | None = None) -> "Operator":
    """One of our own operators, whatever the current folder holds."""
    return next(op for op in operators(shipped_folder() / sample) if op.name == (name or sample))


def operators(folder: Path, file: Path | None = None) -> list["Operator"]:
    """With a `file`, they launch from it in place of the sample's own file of that kind, and leave fast/ out."""
    from tilebook.contract.operator import Operator

    folder = folder.resolve()
    spec = folder / layout.SPEC
    if not spec.is_file():
        raise SetupError(
            f"{folder} has no spec.py, which says what its kernels must compute. `tilebook new` makes one."
        )
    found = [value for value in vars(import_file(spec)).values() if isinstance(value, Operator)]
    if not found:
        raise SetupError(f"{spec} declares no operator. Assign a tilebook.spec.Operator to a name there.")
    for operator in found:
        operator.name, operator.folder = operator.name or folder.name, folder
    if len({operator.name for operator in found}) < len(found):
        raise SetupError(f"{spec} declares several operators: give each its own `name`.")
    for operator in found:
        own = {case.name for case in operator.cases}
        operator.cases = [*operator.cases, *(case for case in fast_cases(operator) if case.name not in own)]
    if file and file != kernel_file(folder, *kind_of(file)):
        found = [_launching_from(file, operator) for operator in found]
    return found


def fast_cases(operator: "Operator") -> Sequence["Case"]:
    """From the CASES of fast/cases.py: a list for all the spec's operators, or a dict with a list for each."""
    file = layout.cases_file(operator.folder)
    cases = getattr(_import_optional(file), "CASES", []) if file else []
    if not isinstance(cases, dict):
        return cases
    return next((own for each, own in cases.items() if each.name == operator.name), [])


def named_file(name: str) -> Path | None:
    """The kernel file that a NAME or DIR is, if it is one at the top of a sample."""
    path = Path(name).expanduser()
    is_kernel = path.is_file() and path.suffix == ".py" and path.name != layout.SPEC
    return path.resolve() if is_kernel and layout.sample_of(path.resolve()) == path.resolve().parent else None


@functools.cache
def plain(operator: "Operator") -> "Operator":
    """The same operator, but it launches from the plain files even where fast/ or cuda/ has a launch.

    So do the gradients_of it. With nothing to leave out, this is the operator itself.
    """
    folder = operator.folder
    kinds = [kind for kind in layout.KINDS if layout.plain_file(folder, *kind) and layout.fast_file(folder, *kind)]
    return operator if operator.file or not kinds else _launching_from(layout.plain_file(folder, *kinds[0]), operator)


def _launching_from(file: Path | None, operator: "Operator") -> "Operator":
    other = copy.copy(operator)
    other.file = file
    return other


def file_of(operator: "Operator", cuda: bool = False) -> Path | None:
    """The file that the operator's launch comes from: the one in fast/ or cuda/, if that has a launch for it."""
    kind = cuda, operator.is_backward
    if operator.file and kind_of(operator.file) == kind:
        return operator.file
    top, fast = layout.plain_file(operator.folder, *kind), layout.fast_file(operator.folder, *kind)
    if top and fast and not operator.file and _entry_in(_import_optional(fast), operator):
        return fast
    return top or fast


@functools.cache
def launcher(operator: "Operator", cuda: bool = False) -> Callable[..., None]:
    """Fills the outputs: launch(*outputs, *arguments)."""
    return operator.adapt(entry_function(operator, cuda))


def entry_function(operator: "Operator", cuda: bool = False) -> Callable[..., None]:
    """The sample's `launch_<name>`, else its `launch`."""
    path = file_of(operator, cuda)
    if path is None:
        missing = layout.missing_file(operator.folder, cuda, operator.is_backward)
        if cuda:
            raise NoKernelError(
                f"{operator.name} has no Triton kernel, which a GPU needs. Use NPU or CPU tensors, or add {missing}."
            )
        raise NoKernelError(f"{operator.name} has no PyPTO kernel. Add {missing}.")
    try:
        function = _entry_in(import_file(path), operator)
    except ModuleNotFoundError as error:
        if not re.fullmatch(rf"tilebook_sample_\w+\.{layout.CUDA}", error.name or ""):
            raise
        raise NoKernelError(
            f"{path} needs the folder {operator.folder / layout.CUDA}. Put that back, or delete this file too."
        ) from None
    if function is None:
        raise SetupError(f"{path} must define {_own_entry(operator)}() or {operator.entry}().")
    return function


def _own_entry(operator: "Operator") -> str:
    return f"{operator.entry}_{operator.name.removesuffix('_backward' * operator.is_backward)}"


def _entry_in(module: ModuleType, operator: "Operator") -> Callable[..., None] | None:
    return getattr(module, _own_entry(operator), None) or getattr(module, operator.entry, None)


def _import_optional(file: Path) -> ModuleType:
    """A file in fast/ or cuda/, which an edit of the plain files may have left behind."""
    try:
        return import_file(file)
    except ImportError as error:
        raise SetupError(f"{file} does not load: {error}. {edit_or_delete(file.parent)}") from error


def edit_or_delete(folder: Path) -> str:
    """The way out when fast/ or cuda/ is at fault."""
    return f"{folder}{os.sep} is optional: edit it to match the spec and the plain kernel, or delete that folder."
