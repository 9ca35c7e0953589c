"""Which cases a command line asks for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilebook.contract.dtypes import parse_dtype, parse_shape
from tilebook.contract.operator import Case, Operator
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
) -> list[Chosen]:
    """`names` are operators' or cases'. A named case runs in all its dtypes; with none named, the quick ones run."""
    operators = [op for op in operators if op.name in names] or operators
    case_names = set(names) - {op.name for op in operators}
    known = {case.name: None for op in operators for case in op.cases if case.runs_on(is_cuda(mode))}
    if unknown := case_names - set(known):
        raise SetupError(f"No case is named {min(unknown)!r} in {mode} mode. The cases: {', '.join(known)}.")
    if shape is not None and case_names:
        raise SetupError("Give either a case or --shape, not both.")
    if shape is not None:
        return [own_shape(op, shape, dtype) for op in operators]

    wanted = None if dtype is None else parse_dtype(dtype)
    matching = [
        Chosen(op, case, each)
        for op in operators
        for case in op.cases
        if case.runs_on(is_cuda(mode)) and case.name in (case_names or known)
        for each in case.dtypes
        if wanted in (None, each)
    ]
    if not matching:
        raise SetupError(f"No case runs in {dtype or 'any dtype'} in {mode} mode. See --list, or give a --shape.")
    if everything or case_names:
        return matching
    return [one for one in matching if one.case.quick and one.dtype == (wanted or one.case.dtypes[0])] or matching


def benchmarks(operator: Operator, mode: str, shape: str | None = None, dtype: str | None = None) -> list[Chosen]:
    """The operator's benchmark cases; if it declares none, its first case."""
    if shape is not None:
        return [own_shape(operator, shape, dtype)]
    cases = [case for case in operator.benchmarks if case.runs_on(is_cuda(mode))] or operator.cases[:1]
    return [Chosen(operator, case, case.dtypes[0] if dtype is None else parse_dtype(dtype)) for case in cases]


def own_shape(operator: Operator, shape: str, dtype: str | None) -> Chosen:
    default = operator.cases[0].dtypes[0] if operator.cases else torch.float32
    return Chosen(operator, Case("custom", parse_shape(shape)), default if dtype is None else parse_dtype(dtype))
