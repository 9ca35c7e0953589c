"""Which file of a sample holds what. This reads names and text, and imports none of them.

    spec.py             the contract
    NAME.py             the plain kernel         fast/forward.py, fast/backward.py   optional, and run in their place
    NAME_backward.py    its backward             fast/cases.py                       further cases
    NAME_cuda.py        the plain Triton kernel  cuda/forward.py, cuda/backward.py   the same for Triton

After `cp -r` the files at the top still have the old NAME, and are found all the same.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SPEC, FAST, CUDA = "spec.py", "fast", "cuda"
_HAS_A_LAUNCH = re.compile(rb"^(def launch|launch\w* *[:=]|from \.\S* import .*\blaunch)", re.MULTILINE)


class Kind(NamedTuple):
    cuda: bool = False
    backward: bool = False

    def file_name(self, name: str) -> str:
        """Of the file at the top. Only released samples have one for the Triton backward."""
        return f"{name}{'_backward' * self.backward}{'_cuda' * self.cuda}.py"


KINDS = tuple(Kind(cuda, backward) for cuda in (False, True) for backward in (False, True))


def is_sample(folder: Path) -> bool:
    return (folder / SPEC).is_file()


def sample_of(file: Path) -> Path:
    """The folder that a file lies in, or the sample that this is the fast/ or cuda/ of."""
    folder = file.parent
    return (
        folder.parent if folder.name in (FAST, CUDA) and is_sample(folder.parent) and not is_sample(folder) else folder
    )


def kind_of(file: Path) -> Kind:
    if sample_of(file) != file.parent:
        return Kind(file.parent.name == CUDA, "backward" in file.stem.split("_"))
    words = file.stem.removeprefix(_name(file.parent)).split("_")[1:]
    return Kind("cuda" in words, "backward" in words)


def plain_file(folder: Path, cuda: bool = False, backward: bool = False) -> Path | None:
    """The file at the top that has the launch functions of that kind."""
    kind = Kind(cuda, backward)
    named = folder / kind.file_name(_name(folder))
    if _launches(named):
        return named
    others = [file for file in sorted(folder.glob("*.py")) if kind_of(file) == kind and _launches(file)]
    # softmax.py, not softmax_v2.py
    return min(others, key=lambda file: len(file.name), default=named if named.is_file() else None)


def fast_file(folder: Path, cuda: bool = False, backward: bool = False) -> Path | None:
    """The file in fast/ or cuda/ whose launch functions take the place of the plain file's."""
    file = folder / (CUDA if cuda else FAST) / ("backward.py" if backward else "forward.py")
    return file if file.is_file() else None


def kernel_file(folder: Path, cuda: bool = False, backward: bool = False) -> Path | None:
    """A file of that kind, the plain one if there is one."""
    return plain_file(folder, cuda, backward) or fast_file(folder, cuda, backward)


def missing_file(folder: Path, cuda: bool = False, backward: bool = False) -> Path:
    """Where to add a kernel of that kind."""
    return folder / CUDA / "backward.py" if cuda and backward else folder / Kind(cuda, backward).file_name(folder.name)


def cases_file(folder: Path) -> Path | None:
    file = folder / FAST / "cases.py"
    return file if file.is_file() else None


def files_of(folder: Path, cuda: bool = True, fast: bool = True) -> list[Path]:
    """The sample's spec and kernel files, and those of its files that they import."""
    kinds = [kind for kind in KINDS if cuda or not kind.cuda]
    entries = [plain_file(folder, *kind) for kind in kinds]
    entries += [fast_file(folder, *kind) for kind in kinds if fast or kind.cuda]
    files = [folder / SPEC, *filter(None, [*entries, cases_file(folder) if fast else None])]
    for file in files:  # which grows
        files += [other for other in dict.fromkeys(_imported_by(file)) if other.is_file() and other not in files]
    return files


def _imported_by(file: Path) -> Iterator[Path]:
    """Every file that its relative imports could mean."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # whoever runs the file is told
        return
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from [source.with_suffix(".py")] if node.module else ()
            yield from (source / f"{alias.name}.py" for alias in node.names)


def _name(folder: Path) -> str:
    """The folder's name, unless it is that of another kind of file in it, as after `cp -r softmax softmax_cuda`."""
    shorter = re.sub(r"(_backward)?(_cuda)?$", "", folder.name, count=1)
    return shorter if shorter != folder.name and _launches(folder / f"{shorter}.py") else folder.name


def _launches(file: Path) -> bool:
    return file.is_file() and bool(_HAS_A_LAUNCH.search(file.read_bytes()))
