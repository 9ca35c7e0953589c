"""Takes out of an exported file what only the tuner used, and then all that nothing uses."""

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tilebook.cli.export.text import Edit, Text, free_names, parameters, stored

_FOR_THE_TUNER = {"others", "vary", "fits", "example", "small"}


def trim(source: str, public: Collection[str], rules: Collection[str]) -> str:
    """The `rules` return a Space before, and its tiling after."""
    text = Text(source)
    spaces = {f.name for f in _functions(text) if f.name in rules or (f.returns and "Space" in ast.unparse(f.returns))}
    steps = (_spaces, lambda t: _unused_locals(t, spaces), lambda t: _unused_parameters(t, spaces - set(rules)))
    while edits := next(filter(None, (list(step(text)) for step in (*steps, lambda t: _unused(t, public)))), None):
        text = Text(text.edited(edits))
    if not any(isinstance(node, ast.Attribute) and node.attr in _FOR_THE_TUNER for node in ast.walk(text.tree)):
        return text.data.decode()
    # A rule that looks inside a Space keeps it.
    text = Text(source)
    returns = [s.value for f in _functions(text) if f.name in rules for s in _own_returns(f) if s.value]
    return text.edited((*text.span(v), f"(space := {text.at(text.span(v))}).shared or space.rule") for v in returns)


def _functions(text: Text) -> list[ast.FunctionDef]:
    return [statement for statement in text.tree.body if isinstance(statement, ast.FunctionDef)]


def _own_returns(node: ast.AST) -> Iterator[ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from _own_returns(child)


def _spaces(text: Text) -> Iterator[Edit]:
    """Each Space becomes the tiling that a call would take from it."""
    for node in ast.walk(text.tree):
        kept = None
        if isinstance(node, ast.Call):
            given, callee = {keyword.arg: keyword.value for keyword in node.keywords}, ast.unparse(node.func)
            is_change = callee.endswith("replace") and given and given.keys() <= {*_FOR_THE_TUNER, "rule", "shared"}
            if callee == "Space" or is_change:
                kept = given.get("shared") or given.get("rule") or node.args[0]
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Space":
            kept = node.slice
        elif isinstance(node, ast.Attribute) and node.attr == "rule" and isinstance(node.ctx, ast.Load):
            kept = node.value
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") in _FOR_THE_TUNER:
            yield *text.lines_of(node), ""
        if kept and isinstance(node, ast.expr):
            code = text.at(text.span(kept))
            is_closed = isinstance(kept, ast.Call | ast.Name | ast.Attribute | ast.Subscript)
            yield *text.span(node), code if is_closed else f"({code})"


def _dead(body: Sequence[ast.stmt], live: set[str]) -> list[ast.stmt]:
    """The definitions that lead to none of the `live` names, nor to any other kind of statement."""
    dead: list[ast.stmt] = [
        s for s in body if isinstance(s, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.FunctionDef | ast.ClassDef)
    ]
    while True:
        live = live | {use.id for statement in body if statement not in dead for use in free_names(statement)}
        if not any(stored(statement) & live for statement in dead):
            return dead
        dead = [statement for statement in dead if not stored(statement) & live]


def _unused_locals(text: Text, functions: Collection[str]) -> Iterator[Edit]:
    for function in (function for function in _functions(text) if function.name in functions):
        yield from ((*text.lines_of(statement), "") for statement in _dead(function.body, set()))
        used = {use.id for s in function.body for use in free_names(s) if isinstance(use.ctx, ast.Load)}
        for line in function.body:  # as in `a, b = 1, 2`
            sides = [*line.targets, line.value] if isinstance(line, ast.Assign) else []
            if len(pairs := [side.elts for side in sides if isinstance(side, ast.Tuple)]) == 2:
                kept = [pair for pair in zip(*pairs, strict=False) if stored(pair[0]) & used]
                if 0 < len(kept) < len(pairs[0]) == len(pairs[1]):
                    left, right = (
                        ", ".join(text.at(text.span(node)) for node in side) for side in zip(*kept, strict=True)
                    )
                    yield *text.lines_of(line), f"{' ' * line.col_offset}{left} = {right}\n"


def _unused_parameters(text: Text, functions: Collection[str]) -> Iterator[Edit]:
    """One at a time, with the argument of every call."""
    for function in (function for function in _functions(text) if function.name in functions):
        used = {use.id for statement in function.body for use in free_names(statement)}
        own, args = parameters(function), function.args
        defaults = dict(zip(args.args[::-1], args.defaults[::-1], strict=False))
        defaults |= {arg: default for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default}
        calls = [n for n in ast.walk(text.tree) if isinstance(n, ast.Call) and ast.unparse(n.func) == function.name]
        if any(isinstance(argument, ast.Starred) for call in calls for argument in call.args):
            continue
        for place, parameter in enumerate(own):
            if parameter.arg not in used and args.kwonlyargs != [parameter]:
                yield text.without_item(text.span(parameter)[0], text.span(defaults.get(parameter, parameter))[1])
                for call in calls:
                    given: list[Any] = [
                        *call.args[place : place + 1],
                        *(k for k in call.keywords if k.arg == parameter.arg),
                    ]
                    yield from (text.without_item(*text.span(argument)) for argument in given)
                return


def _unused(text: Text, public: Collection[str]) -> Iterator[Edit]:
    yield from ((*text.lines_of(statement), "") for statement in _dead(text.tree.body, set(public)))
