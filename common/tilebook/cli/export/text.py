"""Edits Python source in place, so that its comments and layout survive."""

import ast
from collections.abc import Iterable, Iterator, Sequence

Edit = tuple[int, int, str]  # replace the bytes from, up to, with
Function = ast.FunctionDef | ast.Lambda


class Text:
    def __init__(self, source: str) -> None:
        self.tree, self.data = ast.parse(source), source.encode()  # a tree's columns count bytes
        self.lines = self.data.splitlines(keepends=True)

    def offset(self, line: int, column: int = 0) -> int:
        return sum(map(len, self.lines[: line - 1])) + column

    def span(self, node: ast.expr | ast.arg | ast.keyword) -> tuple[int, int]:
        return self.offset(node.lineno, node.col_offset), self.offset(node.end_lineno or 0, node.end_col_offset or 0)

    def lines_of(self, statement: ast.stmt) -> tuple[int, int]:
        """Its whole lines, with its decorators and the comments just above."""
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        while first > 1 and self.lines[first - 2].lstrip().startswith(b"#"):
            first -= 1
        return self.offset(first), self.offset((statement.end_lineno or 0) + 1)

    def at(self, span: tuple[int, int]) -> str:
        return self.data[span[0] : span[1]].decode()

    def without_item(self, start: int, end: int) -> Edit:
        """Takes an argument or a parameter out of its list, with one comma."""
        after, before = self.data[end:].lstrip(), self.data[:start].rstrip()
        if before.endswith(b","):
            return len(before) - 1, end, ""
        return start, len(self.data) - len(after[1:].lstrip()) if after.startswith(b",") else end, ""

    def edited(self, edits: Iterable[Edit], span: tuple[int, int] | None = None) -> str:
        """An edit that overlaps an earlier one is left out."""
        done, stop = span or (0, len(self.data))
        pieces = []
        for start, end, new in sorted(edits, key=lambda edit: (edit[0], -edit[1])):
            if start >= done:
                pieces += [self.data[done:start].decode(), new]
                done = end
        return "".join(pieces) + self.data[done:stop].decode()


def stored(node: ast.AST) -> set[str]:
    """The names that a statement defines or changes in its own scope."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        return set()
    if isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        while isinstance(node, ast.Subscript | ast.Attribute):
            node = node.value
        return {node.id} if isinstance(node, ast.Name) else set()
    return {name for child in ast.iter_child_nodes(node) for name in stored(child)}


def free_names(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Every use of a name that no function or comprehension inside `node` binds."""
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    inner = local
    body: Sequence[ast.AST] = ()
    if isinstance(node, Function | ast.ClassDef):
        body = node.body if isinstance(node.body, list) else [node.body]
        nodes = [each for part in body for each in ast.walk(part)]
        assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        assigned |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own = {name for part in body for name in stored(part)} & assigned  # `table[key] = 1` binds no name
        inner = local | own | (set() if isinstance(node, ast.ClassDef) else {arg.arg for arg in parameters(node)})
    elif generators := getattr(node, "generators", None):
        local |= {name for generator in generators for name in stored(generator.target)}
    for child in ast.iter_child_nodes(node):
        yield from free_names(child, inner if child in body else local)


def parameters(function: Function) -> list[ast.arg]:
    args = function.args
    return [*args.posonlyargs, *args.args, *args.kwonlyargs, *filter(None, (args.vararg, args.kwarg))]
