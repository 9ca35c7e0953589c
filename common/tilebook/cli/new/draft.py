"""A sample's files under a new name: made in memory, then written whole or not at all."""

import ast
import dataclasses
import os
import re
import shutil
from pathlib import Path

from tilebook.cli.new import names
from tilebook.contract import catalog
from tilebook.errors import SetupError


@dataclasses.dataclass
class Draft:
    name: str
    source: str
    operators: list[str]
    files: dict[str, str]


def of(name: str, source: str | None, with_cuda: bool) -> Draft:
    """Only the code is copied. Figures and pictures would be untrue after the first edit."""
    names.require_usable(name)
    folder = _source_folder(source)
    kernels = [catalog.kernel_file(folder, cuda) for cuda in (False, True)]
    if kernels[0] is None or (with_cuda and kernels[1] is None):
        raise SetupError(
            f"{folder} has no {'Triton kernel. Drop --cuda' if kernels[0] else 'PyPTO kernel. Copy another'}."
        )
    originals = {_renamed(path, kernels[0].stem, name): path for path in catalog.files_of(folder, with_cuda)}
    try:
        files = {file: path.read_text(encoding="utf-8-sig") for file, path in originals.items()}
        files["spec.py"], renamed = _rename_operators(files["spec.py"], name, folder)
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"Cannot read the sample in {folder}: {error}. Mend it, or copy another.") from None

    words = {
        f"{entry}_{old}": f"{entry}_{new}" for old, new in renamed.items() for entry in ("launch", "launch_keeping")
    }
    words |= {f"from .{path.stem} import": f"from .{Path(file).stem} import" for file, path in originals.items()}
    words |= {path.name: file for file, path in originals.items()}
    pattern = re.compile(rf"\b(?:samples/{re.escape(folder.name)}/)?({'|'.join(map(re.escape, words))})\b")
    files = {file: pattern.sub(lambda found: words[found[1]], text) for file, text in files.items()}
    return Draft(name, folder.name, list(renamed.values()), files)


def write(draft: Draft, parent: Path, readme: str) -> Path:
    folder = parent / draft.name
    if os.path.lexists(folder):
        raise SetupError(f"{folder} exists, and was left as it is. Use another name or another --dir.")
    names.require_free([draft.name, *draft.operators])
    try:
        folder.mkdir(parents=True)
        try:
            for file, text in (draft.files | {"README.md": readme}).items():
                (folder / file).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Give --dir a writable folder.") from None
    return folder


def _renamed(path: Path, old: str, new: str) -> str:
    cuda, backward = kind = catalog.kind_of(path)
    if path == catalog.kernel_file(path.parent, *kind):
        return f"{new}{'_backward' * backward}{'_cuda' * cuda}.py"
    return new + path.name.removeprefix(old) if path.name.startswith(f"{old}_") else path.name


def _source_folder(source: str | None) -> Path:
    """A folder, a sample, or the sample that holds an operator. By default, the template beside this file."""
    path = Path(__file__).with_name("elementwise") if source is None else Path(source).expanduser()
    if os.path.isfile(path / "spec.py"):
        return path.resolve()
    samples = catalog.all_samples()
    for folder in samples:
        if source == folder.name or source in names.declared(folder):
            return folder
    known = ", ".join(folder.name for folder in samples)
    raise SetupError(f"--from {source!r} is no sample and no folder with a spec.py. The samples are {known}.")


def _rename_operators(spec: str, name: str, folder: Path) -> tuple[str, dict[str, str]]:
    """A lone operator becomes NAME. Several become NAME_silu and so on, to stand beside those they were copied from."""
    nodes = names.name_nodes(spec.encode())
    literals = [node for node in nodes if isinstance(node, ast.Constant) and node.lineno == node.end_lineno]
    if literals != nodes:
        raise SetupError(f"{folder / 'spec.py'} computes its operators' names. Copy it with `cp -r`, and rename them.")
    renamed = {folder.name: name} if not literals else {}
    lines = spec.encode().splitlines(keepends=True)  # the tree's columns count bytes
    for node in reversed(literals):
        old = str(node.value)
        new = name if len(literals) == 1 or old == folder.name else f"{name}_{old.removeprefix(f'{folder.name}_')}"
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + f'"{new}"'.encode() + line[node.end_col_offset :]
        renamed = {old: new} | renamed
    return b"".join(lines).decode(), renamed
