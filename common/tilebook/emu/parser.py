"""What PyPTO's parser refuses in the body of a kernel or of a frontend.function."""

import ast
import collections
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import pypto

from tilebook.emu import hooks
from tilebook.emu.call import this_call
from tilebook.emu.faults import Site, fault, is_ours
from tilebook.emu.scalar import Constant, Outcome, Scalar, branch

_HELPER = "move it into a plain helper function, which Python runs."
_LACKING = {
    "While": ("`while`", "use pypto.loop, or `for` over a range."),
    "Break": ("`break`", "work out the loop's count before it, or put the rest of the body under an `if`."),
    "Continue": ("`continue`", "put the rest of the body under an `if`."),
    "With": ("`with`", _HELPER),
    "Try": ("`try`", _HELPER),
    "Match": ("`match`", "use `if` and `elif`."),
    "FunctionDef": ("`def`", "define the function outside the kernel."),
    "ClassDef": ("`class`", "define the class outside the kernel."),
    **dict.fromkeys(("Import", "ImportFrom"), ("`import`", "import at the top of the file.")),
    **dict.fromkeys(("Global", "Nonlocal"), ("`global` or `nonlocal`", _HELPER)),
    "AnnAssign": ("annotation on a variable", "drop the annotation."),
    "ForElse": ("`else` on a `for`", "put those lines after the loop."),
    "ForTarget": ("nested or starred target of a `for`", "take plain names, and unpack them in the body."),
    "Target": ("assignment to an attribute or a starred name", "assign to a plain name or a slice."),
    "Delete": ("`del` of anything but a name", _HELPER),
}


def refuse(problem: str, fix: str, site: Site | None = None) -> None:
    if not hooks.needs_later_release():  # whose parser takes more
        raise fault("parser", problem, fix, site)


def check_definition(definition: ast.FunctionDef, annotations: Mapping[str, Any], file: str) -> None:
    site, given = Site(file, definition.lineno), definition.args
    if definition.returns:
        refuse("PyPTO's parser takes no return annotation, not even `-> None`.", "drop it.", site)
    if given.vararg or given.kwarg or given.kwonlyargs or given.posonlyargs:
        refuse("PyPTO's parser takes no `*`, `**` or `/` among the parameters.", "name each one plainly.", site)
    sharing = collections.defaultdict(list)
    for name, annotation in annotations.items():
        if hasattr(annotation, "to_tensor"):
            sharing[id(annotation)].append(f"`{name}`")
    for names in sharing.values():
        if len(names) > 1:
            problem = f"{' and '.join(names)} share one pypto.Tensor as their annotation, and PyPTO takes them for one."
            refuse(problem, "share the list of axes, and write `pypto.Tensor(AXES)` for each parameter.", site)
    for line in _returns(definition.body):
        problem = "a kernel or a frontend.function cannot return, with a value or without."
        fix = "write the result to an argument: `out[:] = ...`. To skip lines, put them under an `if`."
        if not hooks.needs_later_release():
            raise fault("rebound", problem, fix, Site(file, line))


def _returns(block: list[ast.stmt]) -> Iterator[int]:
    for statement in block:
        if isinstance(statement, ast.Return):
            yield statement.lineno
        elif isinstance(statement, ast.If | ast.For):
            yield from _returns(statement.body + statement.orelse)


class Flattened(tuple[Any, ...]):
    """A NamedTuple, as a kernel with a dynamic axis gets it."""

    whole: Any

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.whole, name)
        problem = f"PyPTO's parser turns a {type(self.whole).__name__} into a plain tuple, which has no `{name}`."
        refuse(problem, "use a frozen dataclass in place of the NamedTuple.")
        return found


# The code that `instrument` makes calls the rest.


def lacks(statement: str) -> None:
    what, fix = _LACKING.get(statement, (statement, _HELPER))
    refuse(f"PyPTO's parser takes no {what} in a kernel's own body.", fix)


def condition(value: Any) -> Any:
    if isinstance(value, Scalar):
        return branch(value)
    if isinstance(value, pypto.SymbolicScalar):
        return _with_free_symbols(value)
    if isinstance(value, Outcome):
        problem = "PyPTO's parser calls pypto.cond itself for an `if` in a kernel's own body, and refuses its result."
        refuse(problem, "write `if condition:`. Only a plain helper function needs pypto.cond.")
    elif not isinstance(value, bool | Constant):
        problem = f"PyPTO's parser needs a bool or a symbolic scalar for an `if`, not {type(value).__name__}."
        refuse(problem, "compare it, as in `n % 16 != 0` or `bias is not None`.")
    return value


def _with_free_symbols(value: Any) -> bool:
    """For a condition on `pypto.SymbolicScalar("name")`. The scheduler's table of symbols starts as zeros."""
    if value.is_concrete():
        return bool(value.concrete())
    import sympy

    expression = sympy.sympify(str(value).replace("RUNTIME_", ""))
    return bool(expression.subs(dict.fromkeys(expression.free_symbols, 0)))


def iterable(items: Any, names: int) -> Any:
    if not isinstance(items, range | list | tuple | Iterator):
        refuse(f"PyPTO's parser cannot loop over a {type(items).__name__}.", "wrap it in iter().")
    elif not isinstance(items, Iterator) and not items:
        refuse("PyPTO's parser refuses a loop over an empty range, list or tuple.", "wrap it in iter().")
    elif not isinstance(items, Iterator) and names not in (0, len(items)):
        problem = f"PyPTO's parser tries to unpack this whole list of {len(items)} into {names} names."
        refuse(problem, "wrap it in iter(), or take one name and unpack it in the body.")
    return items


def unpacked(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        refuse(f"PyPTO's parser unpacks only a list or a tuple, not a {type(value).__name__}.", "wrap it in list().")
    return value


def assigned(value: Any, name: str) -> Any:
    run, held = this_call(), sys._getframe(1).f_locals.get(name)
    loop_made_it = run.body.assigned_in.get(name, run.graph) != run.graph  # PyPTO reads a loop's body afresh
    run.body.assigned_in[name] = run.graph
    if any(held is argument for argument in run.arguments) and not loop_made_it:
        problem = f"this release of PyPTO refuses `{name} = ...`, since `{name}` is a tensor that the kernel was given."
        refuse(problem, f"give the value another name, or write `{name}[:] = ...` if it is a result.")
    return value


def unseen(value: Any, name: str) -> Any:
    problem = f"to PyPTO's parser, `{name}` is not defined inside a comprehension or a lambda."
    refuse(problem, f"use a `for` that appends, or {_HELPER}")
    return value


def callee(function: Any, name: str) -> Any:
    """Where a call by name is a whole expression, the parser reads the function's source."""
    if inspect.isbuiltin(function) or getattr(function, "__module__", "") == "builtins":
        return function
    code = getattr(inspect.unwrap(function), "__code__", None)
    if name in hooks.builtins or (code and is_ours(code.co_filename)):
        return function
    if code.co_name == "<lambda>" if code else not inspect.isclass(function):
        problem = f"PyPTO's parser looks for the `def` of `{name}`, and a lambda or a callable object has none."
        refuse(problem, "write it as a plain function, with `def`.")
    return function
