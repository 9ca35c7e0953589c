"""Reads torch.library schemas from the annotated signature of a spec's `infer`."""

import functools
import inspect
import itertools
import types
import typing
from collections.abc import Sequence
from typing import Any

import torch

from tilebook.contract.operator import Operator
from tilebook.errors import SetupError

_SCHEMA_TYPES: dict[frozenset[Any], str] = {
    frozenset({torch.Tensor}): "Tensor",
    frozenset({int}): "SymInt",
    frozenset({float}): "float",
    frozenset({int, float}): "Scalar",
    frozenset({bool}): "bool",
    frozenset({str}): "str",
    frozenset({torch.dtype}): "ScalarType",
    frozenset({torch.layout}): "Layout",
    frozenset({torch.device}): "Device",
    frozenset({torch.device, str}): "Device",
}
_ITEM_TYPES = {int: "SymInt", float: "float", bool: "bool"}


def parameter_types(operator: Operator) -> dict[str, tuple[str, ...]]:
    """Each parameter's schema type. One that takes a number or a tensor has two: ("Scalar", "Tensor")."""
    hints = typing.get_type_hints(operator.infer)
    found = {}
    for name, parameter in operator.signature.parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        found[name] = () if is_variadic else _schema_types(hints.get(name), parameter.default is None)
        if not found[name]:
            raise SetupError(
                f"{operator.folder / 'spec.py'}: torch.ops cannot take the parameter `{parameter}` of {operator.name}. "
                "Annotate it as Tensor, int, float, bool, str, torch.dtype, torch.device or a sequence of numbers; "
                "any of them may be `| None`."
            )
    return found


def varying_places(operator: Operator) -> tuple[int, ...]:
    kinds = parameter_types(operator)
    for name in operator.varying:
        if len(kinds[name]) < 2:
            raise SetupError(
                f"{operator.folder / 'spec.py'}: `varying` names {name!r}, so annotate that as `float | Tensor`."
            )
    return tuple(map(operator.parameters.index, operator.varying))


def schemas(operator: Operator) -> dict[tuple[str, ...], str]:
    """The schema, less its name, for each choice of parameter types. The first has numbers wherever it may."""
    parameters = operator.signature.parameters.values()
    declare = functools.partial(_declaration, operator.changes)
    returns = ", ".join(["Tensor"] * _output_count(operator))
    return {
        choice: f"({', '.join(map(declare, choice, parameters))}) -> ({returns})"
        for choice in itertools.product(*parameter_types(operator).values())
    }


def _schema_types(hint: Any, none_by_default: bool) -> tuple[str, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = frozenset(typing.get_args(hint) if is_union else [hint])
    optional = "?" if none_by_default or types.NoneType in members else ""
    members = frozenset(type(typing.get_args(m)[0]) if typing.get_origin(m) is typing.Literal else m for m in members)
    members -= {types.NoneType}
    if members in _SCHEMA_TYPES:
        return (_SCHEMA_TYPES[members] + optional,)
    if torch.Tensor in members and members <= {torch.Tensor, int, float}:
        return ("Scalar" + optional, "Tensor")  # Scalar, unlike float, keeps every bit of an int64
    if len(members) == 1 and typing.get_origin(sequence := next(iter(members))) in (Sequence, tuple, list):
        items = set(typing.get_args(sequence)) - {...}
        if len(items) == 1 and (item := _ITEM_TYPES.get(items.pop())):
            return (f"{item}[]{optional}",)
    return ()


def _declaration(changes: Sequence[str], schema_type: str, parameter: inspect.Parameter) -> str:
    if parameter.name in changes:
        return f"Tensor(a{changes.index(parameter.name)}!) {parameter.name}"
    default = parameter.default
    if default is parameter.empty or schema_type == "Tensor":
        return f"{schema_type} {parameter.name}"
    if isinstance(default, torch.dtype | torch.layout):
        text = str(default).removeprefix("torch.")
    elif isinstance(default, str | torch.device):
        text = f'"{default}"'
    else:
        text = repr(list(default) if isinstance(default, tuple) else default)
    return f"{schema_type} {parameter.name}={text}"


def _output_count(operator: Operator) -> int:
    hint = typing.get_type_hints(operator.infer).get("return")
    if hint is types.NoneType and operator.changes:
        return 0
    outputs = typing.get_args(hint) if typing.get_origin(hint) is tuple else (hint,)
    if set(outputs) != {torch.Tensor}:
        raise SetupError(
            f"{operator.folder / 'spec.py'}: torch.ops must know how many outputs {operator.name} has. "
            "Annotate its `infer` with `-> Tensor` or, for example, `-> tuple[Tensor, Tensor]`."
        )
    return len(outputs)
