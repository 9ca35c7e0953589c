"""Finds the Python variable that a loop carries from one iteration to the next, to name it in a fault."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tilebook.emu.faults import KernelFault, Site, fault, here, user_frame

_FIX = (
    "work the value out from the loop index. Keep a running tensor in one made before the loop, and update it with "
    "`name[:] = ...`. Or use Python's range(), which is unrolled."
)
_ONCE = "PyPTO runs the body of a pypto.loop only once, to record it"


def divergence(what: str) -> KernelFault:
    """The fault for an operation that differs from the one that an earlier iteration issued in its place."""
    site = here()
    problem = f"{what} at {site} differs between iterations"
    frame: FrameType | None = user_frame()
    while frame:
        file, line = frame.f_code.co_filename, frame.f_lineno
        for loop in reversed(_loops_around(file, line)):
            for name, changed_at in _carried(loop, line):
                problem = f"`{name}` is carried from one iteration to the next, so {problem}. But {_ONCE}."
                return fault("python-state", problem, _FIX, Site(file, changed_at))
        frame = frame.f_back if not _loops_around(file, line) else None
    return fault("python-state", f"{problem}, through Python state or a shape that is not constant. But {_ONCE}.", _FIX)


class LoopWatch:
    """Catches a counter or list that the loop changes and only later lines use, which no iteration can show."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.file = frame, frame.f_code.co_filename
        self.names = _carried_past(_source(self.file), frame.f_lineno)

    def values(self) -> dict[str, Any]:
        variables = {**self.frame.f_globals, **self.frame.f_locals} if self.names else {}
        return {name: _summary(variables.get(name)) for name in self.names}

    def require_unchanged(self, after_first_iteration: dict[str, Any]) -> None:
        for name, value in self.values().items():
            if value != after_first_iteration[name]:
                problem = f"`{name}` changes in every iteration and is used after the loop. But {_ONCE}."
                raise fault("python-state", problem, _FIX, Site(self.file, self.names[name]))


def _summary(value: Any) -> Any:
    if isinstance(value, list | set | dict):
        return len(value)
    return repr(value) if isinstance(value, int | float | str) else getattr(value, "form", None)


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return []


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _loops_around(file: str, line: int) -> list[ast.For]:
    return [node for node in _parsed(_source(file)) if isinstance(node, ast.For) and _spans(node, line)]


def _uses(node: ast.AST) -> Iterator[tuple[str, bool, int]]:
    """Each mention of a variable, in the order that Python reaches it: its name, whether it changes, its line."""
    match node:
        case ast.Name(id=name, ctx=context):
            yield name, isinstance(context, ast.Store), node.lineno
        case ast.Call(func=ast.Name(id="print")):
            return
        case ast.Assign(targets=targets, value=value):
            for part in (value, *targets):
                yield from _uses(part)
        case ast.AugAssign(target=ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name)), value=value):
            yield from [(name, False, node.lineno), *_uses(value), (name, True, node.lineno)]
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append" | "extend" | "insert" | "pop")):
            yield from [(name, False, node.lineno), (name, True, node.lineno)]
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _uses(child)


def _carried(loop: ast.For, line: int = 0) -> list[tuple[str, int]]:
    """The variables that the body changes after reading them, with the line that does. Those on `line` come first."""
    uses = [*_uses(loop.target), *(use for statement in loop.body for use in _uses(statement))]
    set_first: dict[str, bool] = {}
    for name, changes, _ in uses:
        set_first.setdefault(name, changes)
    on_line = {name for name, changes, at in uses if at == line and not changes}
    updated = {(name, at) for name, changes, at in uses if not changes}
    carried = {
        name: at
        for name, changes, at in uses
        if changes and (not set_first[name] or (at == line and (name, at) in updated))
    }
    return sorted(carried.items(), key=lambda item: item[0] not in on_line)


@functools.lru_cache(maxsize=256)
def _carried_past(source: str, line: int) -> dict[str, int]:
    """The carried variables of the loop on `line` whose next mention after it is a read."""
    around = [node for node in _parsed(source) if isinstance(node, ast.For | ast.FunctionDef) and _spans(node, line)]
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    if not functions or not isinstance(loop := around[-1], ast.For):
        return {}
    set_first: dict[str, bool] = {}
    for name, changes, at in _uses(functions[-1]):
        if at > (loop.end_lineno or line):
            set_first.setdefault(name, changes)
    return {name: at for name, at in _carried(loop) if set_first.get(name) is False}
