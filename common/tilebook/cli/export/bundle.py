"""Gathers functions, and all that they use of the sample's files and of tilebook, under names that do not collide."""

import ast
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tilebook.cli.export.text import Edit, Text, free_names, stored
from tilebook.contract import layout
from tilebook.contract.loading import import_file
from tilebook.errors import SetupError, TilebookError
from tilebook.tiling import chip, choice

_PASTABLE = re.compile(r"tilebook_sample_|__main__|tilebook\.(tiles|spec|errors|tiling|contract|legacy)\b")


@dataclasses.dataclass(eq=False)
class Definition:
    """A top-level statement."""

    module: ModuleType
    statement: ast.stmt
    text: str = ""
    needs: list["Definition"] = dataclasses.field(default_factory=list)
    needs_first: list["Definition"] = dataclasses.field(default_factory=list)  # when it is defined, not when called


class Bundle:
    def __init__(self, reserved: Iterable[str], target: chip.Chip) -> None:
        self.imports = {"import torch"}
        self.definitions: dict[ast.stmt, Definition] = {}
        self.rules: dict[str, choice.Tunable[Any]] = {}
        self._names: dict[tuple[ModuleType | None, str], str] = {(None, name): name for name in reserved}
        self._target = target

    def name_of(self, function: Callable[..., Any], file: Path, wanted: str | None = None) -> str:
        """Take in a function that `file` defines or imports, and return what it is called here."""
        if getattr(torch, getattr(function, "__name__", ""), None) is function:
            return f"torch.{function.__name__}"
        for module in import_file(file), inspect.getmodule(function):
            for name, value in vars(module).items() if module else ():
                if module and value is function:
                    return self._resolve(module, name, [], wanted) or name
        raise SetupError(f"Cannot export {function!r}. Give it a name of its own, at the top level of {file}.")

    def _resolve(self, module: ModuleType, name: str, found: list[Definition], wanted: str | None = None) -> str | None:
        """What to write for a module's global, or None to leave it. Adds the statements that define it to `found`."""
        value = vars(module).get(name)
        if isinstance(value, type) and issubclass(value, TilebookError):
            builtins = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
            return (
                "TypeError"
                if "TypeError" in builtins
                else "IndexError"
                if "IndexError" in builtins
                else next((base for base in builtins if base != "RuntimeError" and "Error" in base), "RuntimeError")
            )
        if not _PASTABLE.match(module.__name__):
            raise SetupError(f"Cannot export a launch that uses {module.__name__}.{name}, which needs tilebook itself.")
        body = _text(module).tree.body
        if statements := [statement for statement in body if name in stored(statement)]:
            if (module, name) not in self._names:
                self._names[module, name] = next(
                    new for new in _names_for(module, wanted or name) if new not in self._names.values()
                )
            if isinstance(value, choice.Tunable):
                self.rules[self._names[module, name]] = value
            found += [self._take(module, statement) for statement in statements]
            return self._names[module, name]
        for statement in reversed(body):
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                continue
            for alias in statement.names:
                if (alias.asname or alias.name.partition(".")[0]) not in (name, "*"):
                    continue
                if isinstance(statement, ast.Import):
                    self.imports.add(ast.unparse(ast.Import([alias])))
                    return None
                source = importlib.util.resolve_name(
                    "." * statement.level + (statement.module or ""), module.__package__
                )
                if alias.name == "*" and not hasattr(importlib.import_module(source), name):
                    continue
                if source.startswith("tilebook"):
                    return self._resolve(sys.modules[source], name if alias.name == "*" else alias.name, found, wanted)
                self.imports.add(
                    ast.unparse(ast.ImportFrom(source, [ast.alias(name) if alias.name == "*" else alias], 0))
                )
                return None
        return None

    def _take(self, module: ModuleType, statement: ast.stmt) -> Definition:
        if statement not in self.definitions:
            definition = self.definitions[statement] = Definition(module, statement)
            text = _text(module)
            definition.text = text.edited(list(self._edits(definition, text)), text.lines_of(statement))
        return self.definitions[statement]

    def _edits(self, definition: Definition, text: Text) -> Iterator[Edit]:
        module, statement = definition.module, definition.statement
        parents = {child: node for node in ast.walk(statement) for child in ast.iter_child_nodes(node)}
        if any(re.match(r"(from|import) tilebook\b", ast.unparse(node)) for node in parents if _is_import(node)):
            raise SetupError(f"Cannot export line {statement.lineno} of {module.__file__}, which imports tilebook.")
        skipped = set()
        for decorator in getattr(statement, "decorator_list", ()):
            if re.match(r"(\w+\.)*tunable\b", ast.unparse(decorator)):
                skipped |= set(ast.walk(decorator))
                yield text.offset(decorator.lineno), text.offset(decorator.end_lineno + 1), ""
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            start = text.offset(statement.lineno) + text.lines[statement.lineno - 1].index(b" ") + 1
            yield start, start + len(statement.name.encode()), self._names[module, statement.name]
        for use in (use for use in free_names(statement) if use not in skipped):
            node: Any = use
            owner, name = module, use.id
            while _is_ours(vars(owner).get(name)) and isinstance(parents[node], ast.Attribute):  # as in chip.KB
                owner, node = vars(owner)[name], parents[node]
                name = node.attr
            found: list[Definition] = []
            new: str | None
            if vars(owner).get(name) is chip.current:
                node, new = self._chip(parents[node], parents[parents[node]], found)
            else:
                new = self._resolve(owner, name, found)
            definition.needs += found
            if not isinstance(statement, ast.FunctionDef) or use.lineno < statement.body[0].lineno:
                definition.needs_first += found
            if new:
                yield *text.span(node), new

    def _chip(self, call: Any, around: Any, found: list[Definition]) -> tuple[Any, str]:
        """The file is for one chip, so its counts of cores are constants."""
        is_count = getattr(around, "attr", "") in ("vector_cores", "cube_cores")
        names = {field: field.upper() for field in ([around.attr] if is_count else ["cube_cores", "vector_cores"])}
        for field, constant in names.items():
            self._resolve(chip, constant, found)
            found[
                -1
            ].text = f"{self._names[chip, constant]} = {getattr(self._target, field)}  # set this for your chip\n"
        if is_count:
            return around, self._names[chip, names[around.attr]]
        self.imports.add("import types")
        return call, f"types.SimpleNamespace({', '.join(f'{f}={self._names[chip, c]}' for f, c in names.items())})"

    def in_order(self) -> list[Definition]:
        """Constants and classes, the plain kernels, the fast ones, our helpers, and then the argument checks."""
        modules = sorted(dict.fromkeys(definition.module for definition in self.definitions.values()), key=_is_fast)
        ordered: dict[Definition, None] = {}

        def rank(definition: Definition) -> tuple[Any, ...]:
            name, statement = definition.module.__name__, definition.statement
            is_check, is_ours = bool(re.search(r"\.(spec$|contract\.)", name)), name.startswith("tilebook.")
            if isinstance(statement, ast.FunctionDef):
                return 2 + is_check, is_ours, modules.index(definition.module), statement.lineno
            return isinstance(statement, ast.ClassDef), not is_ours, modules.index(definition.module), statement.lineno

        def place(definition: Definition, is_called: bool, seen: set[Definition]) -> None:
            seen.add(definition)
            is_called = is_called or isinstance(definition.statement, ast.Assign | ast.AnnAssign)
            for other in definition.needs if is_called else definition.needs_first:
                if other not in seen:
                    place(other, is_called, seen)
            ordered[definition] = None

        for definition in sorted(self.definitions.values(), key=rank):
            place(definition, False, set())
        return list(ordered)


def _names_for(module: ModuleType, name: str) -> Iterator[str]:
    stem = module.__name__.rpartition(".")[2]
    yield name
    if name.startswith("launch") and not _is_fast(module):
        stem = "plain"
    yield f"{stem}_{name}" if stem.isidentifier() else f"_{name}"
    yield from (f"{name}_{number}" for number in itertools.count(2))


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_fast(module: ModuleType) -> bool:
    file = Path(inspect.getfile(module))
    return layout.sample_of(file) != file.parent


@functools.cache
def _text(module: ModuleType) -> Text:
    return Text(inspect.getsource(module))


def _is_ours(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.startswith("tilebook")
