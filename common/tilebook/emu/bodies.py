"""Runs a kernel or a nested frontend.function with the variables that PyPTO's parser would give it."""

import dis
import linecache
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pypto

from tilebook.ascend import private
from tilebook.emu import hooks, instrument, parser, syntax
from tilebook.emu.call import this_call
from tilebook.emu.faults import Site, fault, user_frame
from tilebook.emu.scalar import Scalar
from tilebook.emu.state import Body, current, warn
from tilebook.emu.tile import Tile


def call(
    source: Any, args: Sequence[Any], axes: Mapping[str, Scalar], captured: Mapping[str, Any], parsed: bool = True
) -> Mapping[str, Any]:
    """Returns the function's variables as it left them."""

    def resolved(value: Any) -> Any:
        if private.is_nested_function(value):
            return lambda *inner, **named: _call_nested(private.source_function(value), inner, named, axes)
        if type(value) is pypto.SymbolicScalar:
            return axes.get(str(value), value.concrete() if value.is_concrete() else value)
        if parsed and isinstance(value, tuple) and hasattr(type(value), "_fields") and _has_dynamic_axes():
            flattened = parser.Flattened(value)
            flattened.whole = value
            return flattened
        return tuple(map(resolved, value)) if type(value) is tuple else value

    code = _as_parsed(source) if parsed else source.__code__
    cells = zip(source.__code__.co_freevars, source.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells}
    scope = {**hooks.builtins, **source.__globals__, **closure, **captured, instrument.RULES: parser}
    scope.update({name: resolved(scope[name]) for name in (*code.co_names, *closure) if name in scope})
    is_parsed = code is not source.__code__
    # To the parser, `tile = tile * 2` reads the outer `tile`. Python would not, unless the locals come filled in.
    own = code.co_varnames[code.co_argcount :]
    if any(name in scope for name in syntax.place(*definition(code)).read_then_set.intersection(own)):
        code, args = code.replace(co_argcount=len(code.co_varnames)), [*args, *map(scope.get, own)]
    free = tuple(types.CellType(scope[name]) for name in code.co_freevars)
    function: Callable[..., Any] = types.FunctionType(code, scope, None, source.__defaults__, free)
    run = current.run
    outer, run.body = run.body, Body(code, is_parsed)
    returned = function(*map(resolved, args))
    frame, run.body = run.body.frame, outer
    if returned is not None:
        problem = "a kernel or a frontend.function cannot return a value."
        raise fault("rebound", problem, "write it to an argument: `out[:] = ...`.", _line_of(code, "RETURN_"))
    variables = frame.f_locals if frame else {}
    for name, given in zip(code.co_varnames, args, strict=False):
        if isinstance(given, Tile):
            _check_not_rebound(code, name, given, variables.get(name))
    return variables


def _has_dynamic_axes() -> bool:
    return any(tile.dynamic for tile in this_call().arguments)


def _as_parsed(source: Any) -> types.CodeType:
    code = source.__code__
    if found := instrument.instrumented(code, code.co_filename):
        parser.check_definition(found[1], source.__annotations__, code.co_filename)
        return found[0]
    problem = f"the source of {code.co_name} cannot be found, and PyPTO's parser needs it to compile the kernel."
    warn("parser", problem, "define it in a file or a notebook's cell.", definition(code))
    return code


def _call_nested(source: Any, args: Sequence[Any], named: Mapping[str, Any], axes: Mapping[str, Scalar]) -> None:
    """PyPTO's parser inlines the call, and lets its variables overwrite the caller's of the same name."""
    caller, code = user_frame(), source.__code__
    if named or len(args) != code.co_argcount:
        problem = f"PyPTO's parser needs all {code.co_argcount} arguments of {source.__name__}, by position."
        raise fault("parser", problem, "pass each one, with no keywords.")
    theirs, ours = call(source, args, axes, {}), caller.f_locals
    for name in theirs.keys() & ours.keys() & syntax.place(caller.f_code.co_filename, caller.f_lineno).read_later:
        if _identity(theirs[name]) != _identity(ours[name]):
            problem = f"after this call, PyPTO gives the caller's `{name}` the value that it has in {source.__name__}."
            warn("shadowed", problem, f"rename `{name}` in one of the two, or make {source.__name__} a plain function.")


def _identity(value: Any) -> Any:
    return value.form if isinstance(value, Tile | Scalar) else repr(value)


def _check_not_rebound(code: types.CodeType, name: str, given: Tile, final: Any) -> None:
    """Giving an input's name to a new value is fine. Doing so to an output loses the result."""
    if final is given or not isinstance(final, Tile) or final.home is not None:
        return
    untouched = given.blank or (given.last_read < 0 and not given.history)
    if final.used and not untouched:
        return
    problem = f"`{name} = ...` gives the name to a new tensor; the argument `{name}` is not written by it."
    fix = f"write `{name}[:] = ...`, or use pypto.assemble. If `{name}` is no output, give the value another name."
    site = _line_of(code, "STORE_", name)
    if not final.used and (untouched or (given.home is not None and not current.run.clock)):
        raise fault("rebound", problem, fix, site)
    if untouched or not syntax.place(*site).loops:  # the last turn of a recurrence may well go unused
        warn("rebound", problem, fix, site)


def definition(code: types.CodeType) -> Site:
    """The `def` line; the code's own first line is its decorator's."""
    file, first = code.co_filename, code.co_firstlineno
    lines = enumerate(linecache.getlines(file)[first - 1 :], first)
    return Site(file, next((number for number, line in lines if line.lstrip().startswith("def ")), first))


def _line_of(code: types.CodeType, opcode: str, name: str | None = None) -> Site:
    """The last line with such an instruction."""
    offset = max(
        i.offset for i in dis.get_instructions(code) if i.opname.startswith(opcode) and name in (None, i.argval)
    )
    return Site(code.co_filename, max((at, line) for at, line in dis.findlinestarts(code) if at <= offset)[1] or 0)
