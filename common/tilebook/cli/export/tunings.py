"""Writes the user's tuned tilings into an exported rule."""

import ast
import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

from tilebook.cli.export.function import Exported
from tilebook.cli.export.text import Text
from tilebook.contract import layout
from tilebook.contract.dtypes import parse_dtype
from tilebook.contract.operator import Operator
from tilebook.errors import SetupError
from tilebook.tiling import chip, choice, store


def chip_for(operators: Sequence[Operator], name: str | None) -> chip.Chip:
    """The named chip; else the one on which these operators were tuned; else the one that the host models."""
    names = {f"{operator.name}{suffix}" for operator in operators for suffix in ("", "_backward")}
    entries = sorted((e for e in store.read() if e["operator"] in names), key=lambda e: (e["basis"], e["chip"]))
    tuned = [_tuned_on(entry) for entry in entries]  # those that were measured come first
    if not name:
        default = chip.current()
        is_default = not tuned or (tuned[0].device_name is None and (default in tuned or chip.VARIABLE in os.environ))
        return default if is_default else tuned[0]
    measured = [each for each in tuned if name.upper() in (each.device_name or "").upper()]
    whole = [each for each in measured if (each.device_name or "").upper().endswith(name.upper())]
    if whole:
        return whole[0]
    return chip.named(name)._replace(device_name=measured[0].device_name if measured else None)


def _tuned_on(entry: store.Entry) -> chip.Chip:
    name, cubes = entry["chip"], entry.get("cube_cores")
    if entry["basis"] == "modelled":
        return next(
            (one for one in map(chip.named, chip.CUBE_CORES_OF) if one.filed_as("modelled") == name), chip.Chip()
        )
    if type(cubes) is int and cubes > 0:
        return chip.Chip(cubes, 2 * cubes, name)
    try:
        return chip.named(name)._replace(device_name=name)
    except SetupError:
        return chip.current()._replace(device_name=name)


def callers_of(
    rule: choice.Tunable[Any], rules: Iterable[choice.Tunable[Any]], exported: Sequence[Exported]
) -> list[str]:
    """The operators whose entries are for this rule. A backward may share a rule, or have its own of the same name."""
    forward = [each.operator.name for each in exported]
    backward = [f"{each.operator.name}_backward" for each in exported if each.gradients]
    if layout.kind_of(rule.file).backward:
        return backward
    has_twin = any(other.name == rule.name and layout.kind_of(other.file).backward for other in rules)
    return forward if has_twin else forward + backward


def stored_for(rule: choice.Tunable[Any], function: ast.FunctionDef, operators: Sequence[str]) -> dict[Any, Any]:
    """The tilings that calls take from the store, by their problem. Its dynamic sizes are powers of two."""
    is_dtype = ["dtype" in ast.unparse(parameter) for parameter in function.args.args]
    found: dict[Any, Any] = {}
    for operator, name, dtypes, bucket in store.in_use():
        if operator in operators and name == rule.name:
            sizes, types = iter(bucket.split("x", is_dtype.count(False) - 1)), iter(dtypes.split(","))
            # The entry may be for another file's rule of the same name, which takes other arguments.
            with choice.launching(operator), contextlib.suppress(SetupError, TypeError, ValueError):
                problem = tuple(
                    parse_dtype(next(types, "")) if dtype else _literal(next(sizes, "")) for dtype in is_dtype
                )
                if tuned := rule.stored(problem):
                    found.setdefault(problem, tuned[0])
    return found


def write_into(text: Text, function: ast.FunctionDef, dynamic: int, tilings: dict[Any, Any]) -> str:
    names = [parameter.arg for parameter in function.args.args]
    table = f"TUNED_{function.name.removeprefix('choose_').upper()}S"
    rounded = f", with {' and '.join(names[:dynamic])} rounded up to a power of two" * bool(dynamic)
    rows = "".join(f"    {problem!r}: {tiling!r},\n" for problem, tiling in tilings.items())
    key = ", ".join(f"1 << max({name} - 1, 0).bit_length()" if i < dynamic else name for i, name in enumerate(names))
    start, first = text.lines_of(function)[0], text.lines_of(function.body[bool(ast.get_docstring(function))])[0]
    return text.edited(
        [
            (
                start,
                start,
                f"# Found by `tilebook tune`. By ({', '.join(names)}){rounded}.\n{table} = {{\n{rows}}}\n\n\n",
            ),
            (first, first, f"    if tuned := {table}.get(({key}{',' * (len(names) == 1)})):\n        return tuned\n"),
        ]
    )


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text
