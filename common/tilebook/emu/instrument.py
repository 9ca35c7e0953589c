"""Recompiles a kernel's body so that it asks `parser` at each place where PyPTO's parser might refuse it.

PyPTO refuses a line only when it reaches it, and some only for certain values, so the source alone cannot tell.
"""

import ast
import builtins
import copy
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tilebook.emu import syntax
from tilebook.environment import versions

RULES = "<parser>"  # the global through which the new code finds the module `parser`

_PARSED = (ast.Assign, ast.AugAssign, ast.Expr, ast.For, ast.If, ast.Pass, ast.Delete, ast.Assert, ast.Return)
_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """As the file has it now, which is what PyPTO would compile."""
    linecache.checkcache(code.co_filename)
    found = syntax.function_at(code.co_filename, code.co_firstlineno)
    return found if found and found.name == code.co_name else None


@functools.lru_cache(maxsize=512)
def instrumented(code: CodeType, file: str) -> tuple[CodeType, ast.FunctionDef] | None:
    """None if there is no source. Closure variables become globals. Equal code may come from two files."""
    if not (definition := definition_of(code)):
        return None
    function = copy.deepcopy(definition)
    function.body, function.decorator_list = _block(function.body), []
    module = compile(ast.fix_missing_locations(ast.Module([function], [])), file, "exec", dont_inherit=True)
    return [each for each in module.co_consts if isinstance(each, CodeType)][-1], definition


def _ask(rule: str, place: ast.stmt | ast.expr, *arguments: Any) -> ast.expr:
    given = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    line, column = place.lineno, place.col_offset
    where: Any = {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}
    return ast.Call(ast.Attribute(ast.Name(RULES, ast.Load()), rule, ast.Load()), given, [], **where)


def _block(statements: list[ast.stmt]) -> list[ast.stmt]:
    block: list[ast.stmt] = []
    for statement in statements:
        if lacking := _what_is_lacking(statement):
            block.append(ast.copy_location(ast.Expr(_ask("lacks", statement, lacking)), statement))
        if not isinstance(statement, ast.Nonlocal):
            block.append(statement if lacking else _statement(statement))
    return block


def _what_is_lacking(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Raise():
            return None  # PyPTO stops here too, and the kernel's own error says more
        case ast.For(orelse=[_, *_]):
            return "ForElse"
        case ast.For(target=ast.Tuple(elts=names) | ast.List(elts=names)):
            return None if all(isinstance(name, ast.Name) for name in names) else "ForTarget"
        case ast.Delete(targets=targets):
            return None if all(isinstance(target, ast.Name) for target in targets) else "Delete"
        case ast.Assign(targets=targets):
            return None if all(map(_can_be_assigned, targets)) else "Target"
        case ast.AugAssign(target=target):
            return None if _can_be_assigned(target) else "Target"
    return None if isinstance(statement, _PARSED) else type(statement).__name__


def _can_be_assigned(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return all(map(_can_be_assigned, target.elts))
    return isinstance(target, ast.Name | ast.Subscript)


def _statement(statement: ast.stmt) -> ast.stmt:
    match statement:
        case ast.If():
            statement.test = _ask("condition", statement, _expression(statement.test))
            statement.body, statement.orelse = _block(statement.body), _block(statement.orelse)
        case ast.For():
            names = len(getattr(statement.target, "elts", ()))
            statement.iter = _ask("iterable", statement, _expression(statement.iter), names)
            statement.body = _block(statement.body)
        case ast.Assign(targets=targets):
            statement.value = _expression(statement.value)
            if any(isinstance(target, ast.Tuple | ast.List) for target in targets):
                statement.value = _ask("unpacked", statement, statement.value)
            if versions.require_tried().refuses_rebinding:
                nodes = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
                for name in (node.id for node in nodes if isinstance(node.ctx, ast.Store)):
                    statement.value = _ask("assigned", statement, statement.value, name)
        case ast.AugAssign() | ast.Expr():
            statement.value = _expression(statement.value)
        case ast.Assert():
            statement.test = _expression(statement.test)
    return statement


def _expression(expression: ast.expr) -> ast.expr:
    """One that PyPTO hands to Python's eval, with every variable as a local."""
    if any(isinstance(node, _SCOPES) for node in ast.walk(expression)):
        code = compile(ast.Expression(expression), "", "eval")
        expression = _Unseen(set(_globals_of_inner_scopes(code))).visit(expression)
    if isinstance(expression, ast.Call) and isinstance(expression.func, ast.Name):
        expression.func = _ask("callee", expression, expression.func, expression.func.id)
    return expression


def _globals_of_inner_scopes(code: CodeType) -> Iterator[str]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loaded = {each.argval for each in dis.get_instructions(inner) if each.opname == "LOAD_GLOBAL"}
            yield from loaded - vars(builtins).keys()
            yield from _globals_of_inner_scopes(inner)


class _Unseen(ast.NodeTransformer):
    """Marks the uses of `names` inside comprehensions and lambdas, which eval gives no access to its locals."""

    def __init__(self, names: set[str]) -> None:
        self.names, self.depth = names, 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and self.depth and node.id in self.names and isinstance(node.ctx, ast.Load):
            return _ask("unseen", node, node, node.id)
        if not isinstance(node, _SCOPES):
            return self.generic_visit(node)
        # Python works these out before it enters the new scope.
        holder, field = (node, "args") if isinstance(node, ast.Lambda) else (node.generators[0], "iter")
        outside = self.visit(getattr(holder, field))
        setattr(holder, field, None)
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        setattr(holder, field, outside)
        return node
