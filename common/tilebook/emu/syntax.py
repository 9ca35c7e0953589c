"""What the source says about a kernel's variables. It explains or narrows what a run has shown."""

import ast
import dis
import functools
import linecache
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

# These change how a tensor is seen, not what it adds up to, so `w = pypto.cast(w, ...)` carries nothing.
_RESTATING = {"cast", "reshape", "view", "unsqueeze", "transpose", "expand_clone", "clone"}
# Python 3.11 keeps one depth count for all threads in ast.parse, and raises SystemError if two of them meet there.
_parsing = threading.Lock()
_sources: dict[str, tuple[list[str], str]] = {}


class Use(NamedTuple):
    name: str
    changes: bool
    line: int


def _uses(node: ast.AST) -> Iterator[Use]:
    """Each mention of a variable, in the order that Python reaches it. What is only printed does not count."""
    match node:
        case ast.Name(id=name, ctx=context):
            yield Use(name, isinstance(context, ast.Store), node.lineno)
        case ast.Call(func=ast.Name(id="print")):
            return
        case ast.Assign(targets=targets, value=value):
            for part in (value, *targets):
                yield from _uses(part)
        case ast.AugAssign(target=ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name)), value=value):
            yield from [Use(name, False, node.lineno), *_uses(value), Use(name, True, node.lineno)]
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append" | "extend" | "insert" | "pop")):
            yield from [Use(name, False, node.lineno), Use(name, True, node.lineno)]
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _uses(child)


def _restates(value: ast.expr, name: str) -> bool:
    match value:
        case ast.Name(id=found):
            return found == name
        case ast.Subscript(value=inner):
            return _restates(inner, name)
        case ast.Call(func=ast.Attribute(value=receiver, attr=function), args=args) if function in _RESTATING:
            return any(_restates(inner, name) for inner in (receiver, *args[:1]))
    return False


class Place:
    """One line of a file, and the statements around it."""

    def __init__(self, nodes: list[Any], line: int) -> None:
        self.line = line
        around = [
            node for node in nodes if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        self.statement = around[-1] if around else None
        self.function = next((node for node in reversed(around) if isinstance(node, ast.FunctionDef)), None)
        self.loops = [node for node in reversed(around) if isinstance(node, ast.For)]  # innermost first

    @property
    def own_lines(self) -> range:
        """The lines of this statement, less any block under it."""
        if not self.statement:
            return range(self.line, self.line + 1)
        block = getattr(self.statement, "body", None)
        last = block[0].lineno - 1 if block else self.statement.end_lineno or 0
        return range(self.statement.lineno, max(last, self.line) + 1)

    @functools.cached_property
    def read_later(self) -> set[str]:
        """The variables whose next mention after this statement is a read."""
        first: dict[str, bool] = {}
        if self.function and self.statement:
            later = [use for use in _uses(self.function) if use.line > (self.statement.end_lineno or 0)]
            for name, changes, line in later:
                if Use(name, not changes, line) not in later:  # `n += 1` alone makes no use of n
                    first.setdefault(name, changes)
        return {name for name, changes in first.items() if not changes}

    @functools.cached_property
    def read_then_set(self) -> set[str]:
        """The variables that this function assigns to, but reads first."""
        uses = [use for statement in self.function.body for use in _uses(statement)] if self.function else []
        set_first = {use.name: use.changes for use in reversed(uses)}
        return {use.name for use in uses if use.changes and not set_first[use.name]}

    @functools.cached_property
    def carried(self) -> dict[str, int]:
        """What the loops around this line change after reading it, and where. Those that the line reads come first."""
        found: dict[str, int] = {}
        for loop in self.loops:
            uses = [*_uses(loop.target), *(use for statement in loop.body for use in _uses(statement))]
            set_first = {use.name: use.changes for use in reversed(uses)}
            for name, changes, line in uses:
                if changes and (not set_first[name] or (line == self.line and Use(name, False, line) in uses)):
                    found.setdefault(name, line)
        read_here = {use.name for use in _uses(self.statement)} if self.statement else set()
        return dict(sorted(found.items(), key=lambda item: item[0] not in read_here))

    @functools.cached_property
    def restated(self) -> dict[str, int]:
        """The variables that this loop only gives a new layout or dtype, as in `w = pypto.cast(w, ...)`."""
        found = {}
        for node in self.loops[0].body if self.loops else ():
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if _restates(value, name):
                    if self.carried.get(name) == node.lineno:
                        found[name] = node.lineno
        return found

    @functools.cached_property
    def written(self) -> set[str]:
        """The tensors that this function names as the target of a write."""
        found = set()
        for node in ast.walk(self.function) if self.function else ():
            match node:
                case (
                    ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
                    | ast.Call(
                        func=ast.Attribute(value=ast.Name(id="pypto"), attr="assemble"), args=[*_, ast.Name(id=name)]
                    )
                    | ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="assemble" | "move"))
                ):
                    found.add(name)
        return found


def instruction_of(frame: FrameType) -> str:
    """The name of the bytecode that `frame` is running."""
    code, at = frame.f_code.co_code, frame.f_lasti
    while code[at] == dis.EXTENDED_ARG:  # Python 3.10 stays at the prefix of a large argument, such as a far jump's
        at += 2
    return dis.opname[code[at]]


def function_at(file: str, first_line: int) -> ast.FunctionDef | None:
    """The one that starts on that line, with its first decorator if it has any."""
    functions = (node for node in _nodes(_source_of(file)) if isinstance(node, ast.FunctionDef))
    return next((f for f in functions if min([f.lineno, *(d.lineno for d in f.decorator_list)]) == first_line), None)


def place(file: str, line: int) -> Place:
    return _place(_source_of(file), line)


def _source_of(file: str) -> str:
    lines = linecache.getlines(file)
    known, source = _sources.get(file, (None, ""))
    if known is not lines:  # linecache gives the same list until the file changes
        _sources[file] = lines, (source := "".join(lines))
    return source


@functools.lru_cache(maxsize=256)
def _place(source: str, line: int) -> Place:
    return Place(_nodes(source), line)


@functools.lru_cache(maxsize=16)
def _nodes(source: str) -> list[ast.AST]:
    try:
        with _parsing:
            return list(ast.walk(ast.parse(source)))  # outer nodes first
    except SyntaxError:  # the file has changed since it was imported
        return []
