"""A sample's files under a new name: made in memory, then written whole or not at all."""

import ast
import dataclasses
import os
import re
import shutil
from pathlib import Path

from tilebook.cli.new import names
from tilebook.contract import catalog, layout
from tilebook.errors import SetupError


@dataclasses.dataclass
class Draft:
    name: str
    source: str
    operators: list[str]
    files: dict[str, str]


def of(name: str, source: str | None, with_cuda: bool, with_fast: bool = False) -> Draft:
    """Only the code is copied. Figures and pictures would be untrue after the first edit."""
    names.require_usable(name)
    folder = _source_folder(source)
    if not (main := layout.plain_file(folder)):
        raise SetupError(f"{folder} has no PyPTO kernel. Copy another.")
    if with_cuda and not layout.kernel_file(folder, cuda=True):
        raise SetupError(f"{folder} has no Triton kernel. Drop --cuda.")
    if with_fast and not (folder / layout.FAST).is_dir():
        raise SetupError(f"{folder} has no {layout.FAST}/ folder: its plain kernel is all there is. Drop --fast.")
    originals: dict[str, Path] = {}
    for path in layout.files_of(folder, with_cuda, with_fast):
        file = _renamed(path, folder, main.stem, name)
        if (other := originals.setdefault(file, path)) != path:
            raise SetupError(
                f"{other.name} and {path.name} of {folder.name} would both become {file}. "
                f"Use another name, such as my_{name}."
            )
    try:
        files = {file: path.read_text(encoding="utf-8-sig") for file, path in originals.items()}
        files[layout.SPEC], renamed = _rename_operators(files[layout.SPEC], name, folder)
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"Cannot read the sample in {folder}: {error}. Mend it, or copy another.") from None

    at_top = {path.name: file for file, path in originals.items() if path.parent == folder}
    words = {
        f"{entry}_{old}": f"{entry}_{new}" for old, new in renamed.items() for entry in ("launch", "launch_keeping")
    } | at_top
    pattern = re.compile(rf"\b(?:samples/{re.escape(folder.name)}/)?({'|'.join(map(re.escape, words))})\b")
    modules = {Path(old).stem: Path(new).stem for old, new in at_top.items() if old != new}
    for file, text in files.items():
        files[file] = _with_imports(pattern.sub(lambda found: words[found[1]], text), len(Path(file).parts), modules)
    return Draft(name, folder.name, list(renamed.values()), files)


def _with_imports(text: str, dots: int, modules: dict[str, str]) -> str:
    """The text with the new names of the `modules` that it imports from the sample's top, which is `dots` away."""

    def module(found: re.Match[str]) -> str:
        new = modules.get(found[1])
        return f"{new}{found[2] or f' as {found[1]}'}" if new else found[0]

    start = rf"^([ \t]*from \.{{{dots}}})"
    text = re.sub(rf"{start}(\w+)", lambda found: found[1] + modules.get(found[2], found[2]), text, flags=re.MULTILINE)
    return re.sub(
        rf"{start}( import )(\([^)]*\)|[\w, ]+)",
        lambda found: found[1] + found[2] + re.sub(r"(\w+)( as \w+)?", module, found[3]),
        text,
        flags=re.MULTILINE,
    )


def write(draft: Draft, parent: Path, readme: str) -> Path:
    folder = parent / draft.name
    if os.path.lexists(folder):
        raise SetupError(f"{folder} exists, and was left as it is. Use another name or another --dir.")
    names.require_free([draft.name, *draft.operators])
    try:
        folder.mkdir(parents=True)
        try:
            for file, text in (draft.files | {"README.md": readme}).items():
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Give --dir a writable folder.") from None
    return folder


def _renamed(path: Path, folder: Path, old: str, new: str) -> str:
    """Its path within the new sample. Only files at the top bear a sample's name."""
    if path.parent != folder:
        return path.relative_to(folder).as_posix()
    if path == layout.plain_file(folder, *(kind := layout.kind_of(path))):
        return kind.file_name(new)
    return new + path.name.removeprefix(old) if path.name.startswith(f"{old}_") else path.name


def _source_folder(source: str | None) -> Path:
    """A folder, a sample, or the sample that holds an operator. By default, the template beside this file."""
    path = Path(__file__).with_name("elementwise") if source is None else Path(source).expanduser()
    if os.path.isfile(path / layout.SPEC):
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
        raise SetupError(
            f"{folder / layout.SPEC} computes its operators' names. Copy it with `cp -r`, and rename them."
        )
    renamed = {folder.name: name} if not literals else {}
    lines = spec.encode().splitlines(keepends=True)  # the tree's columns count bytes
    for node in reversed(literals):
        old = str(node.value)
        new = name if len(literals) == 1 or old == folder.name else f"{name}_{old.removeprefix(f'{folder.name}_')}"
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + f'"{new}"'.encode() + line[node.end_col_offset :]
        renamed = {old: new} | renamed
    return b"".join(lines).decode(), renamed
