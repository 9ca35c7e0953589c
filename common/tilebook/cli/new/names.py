"""Which names a new operator may take, and which the samples have taken."""

import ast
import keyword
import re
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from tilebook.contract import catalog, layout
from tilebook.errors import SetupError

# A sample run as a script puts its folder first on the path, so NAME.py would hide these wherever they are installed.
_MODULES_ELSEWHERE = {"pypto", "tilebook", "torch", "torch_npu", "transformers", "triton", "pytest", "conftest"}
# The sample's other file and its folders, and attributes that tilebook.ops and torch.ops.tilebook have of their own.
_RESERVED = {"spec", layout.FAST, layout.CUDA, "load", "track", "name"}


def require_usable(name: str) -> None:
    # Narrower than Python's rule, as the name is also that of a torch op.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        tidied = re.sub(r"[^A-Za-z0-9]+", "_", Path(name).name.removesuffix(".py")).strip("_")
        example = tidied if tidied[:1].isalpha() else "my_op"
        place = " Give the folder with --dir." if "/" in name else ""
        raise SetupError(
            f"{name!r} cannot name an operator: use an identifier of ASCII letters and digits that starts with a "
            f"letter, with single underscores between words, such as {example}.{place}"
        )
    if name.endswith("_cuda"):
        raise SetupError(f"{name}.py would be taken for a Triton kernel. Use a name that does not end in _cuda.")
    if keyword.iskeyword(name) or name in _RESERVED:
        raise SetupError(f"{name!r} is reserved. Use another name, such as my_{name}.")
    if _is_module(name):
        raise SetupError(f"{name}.py would shadow the Python module {name}. Use another name, such as my_{name}.")


def require_free(names: Iterable[str]) -> None:
    """Commands and stored tilings know an operator by its name alone."""
    taken = {name: folder for folder in catalog.all_samples() for name in (folder.name, *declared(folder))}
    for name in names:
        if name in taken:
            raise SetupError(f"{name!r} is taken by {taken[name]}. Use another name, such as my_{name}.")


def declared(folder: Path) -> list[str]:
    """The names that a spec gives its operators. It is read, not run, so that a half-edited sample stops nothing."""
    try:
        return [
            str(node.value)
            for node in name_nodes((folder / layout.SPEC).read_bytes())
            if isinstance(node, ast.Constant)
        ]
    except (OSError, SyntaxError, ValueError):
        return []


def name_nodes(spec: bytes) -> list[ast.expr]:
    """The value of `name=` in each Operator(...), in the order of the file."""
    calls = [node for node in ast.walk(ast.parse(spec)) if isinstance(node, ast.Call)]
    operators = [call for call in calls if ast.unparse(call.func).rpartition(".")[2] == "Operator"]
    values = [argument.value for call in operators for argument in call.keywords if argument.arg == "name"]
    return sorted(values, key=lambda node: (node.lineno, node.col_offset))


def _is_module(name: str) -> bool:
    if name in sys.stdlib_module_names or name in _MODULES_ELSEWHERE:
        return True
    # `python -m tilebook` has the current folder on its path, and the new sample's script will not.
    spec = PathFinder.find_spec(name, [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()])
    return spec is not None
