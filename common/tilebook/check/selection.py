"""Which cases a command line asks for."""

import ast
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilebook.check.standard import cases_of
from tilebook.contract.backward import gradients_of
from tilebook.contract.dtypes import parse_dtype, parse_shape
from tilebook.contract.operator import Backward, Case, Operator
from tilebook.errors import SetupError
from tilebook.runtime import is_cuda


class Chosen(NamedTuple):
    operator: Operator
    case: Case
    dtype: torch.dtype


def checks(
    operators: Sequence[Operator],
    mode: str,
    names: Sequence[str] = (),
    everything: bool = False,
    shape: str | None = None,
    dtype: str | None = None,
    settings: Sequence[str] = (),
) -> list[Chosen]:
    """`names` are operators' or cases'. A named case runs in all its dtypes; with none named, the quick ones run."""
    operators = [op for op in operators if op.name in names] or operators
    case_names = set(names) - {op.name for op in operators}
    operators = taking(operators, settings)
    known = {case.name: None for op in operators for case in cases_of(op) if case.runs_on(is_cuda(mode))}
    timed = []
    if everything and (case_names or mode == "sim"):  # large shapes get other tilings, and so other device code
        timed = [one for op in operators if op.benchmarks for one in benchmarks(op, mode, settings=settings)]
    if unknown := case_names - set(known) - {one.case.name for one in timed}:
        raise SetupError(f"No case is named {min(unknown)!r} in {mode} mode. The cases: {', '.join(known)}.")
    if shape is not None and case_names:
        raise SetupError("Give either a case or --shape, not both.")
    if shape is not None:
        return [own_shape(op, shape, dtype, settings) for op in operators]

    wanted = None if dtype is None else parse_dtype(dtype)
    matching = [
        Chosen(op, case.with_settings(_parsed(op, settings)) if settings else case, each)
        for op in operators
        for case in cases_of(op)
        if case.runs_on(is_cuda(mode)) and case.name in (case_names or known)
        for each in case.dtypes
        if wanted in (None, each)
    ]
    checked = [(op, case.name, case.shape, each) for op, case, each in matching]
    matching += [
        Chosen(op, case, each)
        for op, case, each in timed
        if wanted in (None, each) and (not case_names or case.name in case_names)
        if (op, case.name, case.shape, each) not in checked
    ]
    if not matching:
        raise SetupError(f"No case runs in {dtype or 'any dtype'} in {mode} mode. See --list, or give a --shape.")
    if everything or case_names:
        return matching
    return [one for one in matching if one.case.quick and one.dtype == (wanted or one.case.dtypes[0])] or matching


def benchmarks(
    operator: Operator,
    mode: str,
    shape: str | None = None,
    dtype: str | None = None,
    names: Sequence[str] = (),
    settings: Sequence[str] = (),
) -> list[Chosen]:
    """The operator's benchmark cases, or its first case if it has none. `names` picks any of either kind."""
    if shape is not None:
        return [own_shape(operator, shape, dtype, settings)]
    cases = [case for case in operator.benchmarks if case.runs_on(is_cuda(mode))]
    if names:
        known = {case.name: case for case in (*cases_of(operator), *cases) if case.runs_on(is_cuda(mode))}
        cases = [known[name] for name in names if name in known]
    return [
        Chosen(
            operator, case.with_settings(_parsed(operator, settings)), parse_dtype(dtype) if dtype else case.dtypes[0]
        )
        for case in (cases if names else cases or operator.cases[:1])
    ]


def own_shape(operator: Operator, shape: str, dtype: str | None, settings: Sequence[str] = ()) -> Chosen:
    default = operator.cases[0].dtypes[0] if operator.cases else torch.float32
    case = Case(Case.CUSTOM, parse_shape(shape)).with_settings(_parsed(operator, settings))
    return Chosen(operator, case, default if dtype is None else parse_dtype(dtype))


def backward(chosen: Chosen) -> Chosen:
    """The same case, for the operator's backward kernels alone."""
    operator = chosen.operator
    if not isinstance(operator.backward, Backward) or not (gradients := gradients_of(operator)):
        raise SetupError(f"{operator.name} has no backward kernel. Its spec declares one with backward=Backward(...).")
    return chosen._replace(operator=gradients)


def taking(operators: Sequence[Operator], settings: Sequence[str]) -> Sequence[Operator]:
    """Those that have every parameter that --set names. If none has, the first says what is wrong when it is used."""
    names = [text.partition("=")[0].strip() for text in settings]
    return [op for op in operators if all(map(op.takes, names))] or operators


def _parsed(operator: Operator, settings: Sequence[str]) -> dict[str, Any]:
    """Each of `settings` is NAME=VALUE, as given to --set."""
    found = {name.strip(): _value(value.strip()) for name, _, value in (text.partition("=") for text in settings)}
    for name in found:
        if not operator.takes(name):
            raise SetupError(
                f"--set {name}: {operator.name} has no such argument. It has {', '.join(operator.parameters)}."
            )
    return found


def _value(text: str) -> Any:
    """A Python literal, a number such as inf, a dtype, or else the text itself."""
    words = {"true": True, "false": False}
    for parse in ast.literal_eval, float, parse_dtype, lambda word: words[word.lower()]:
        with contextlib.suppress(ValueError, SyntaxError, KeyError, SetupError):
            return parse(text)
    return text
