"""Runs an exported file on the sample's quick cases, so that a file that does not work is never handed over."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilebook import emu
from tilebook.ascend import private
from tilebook.check import selection
from tilebook.check.standard import StandardCase
from tilebook.check.verify import Judge, Run
from tilebook.cli.export.function import Exported
from tilebook.contract.backward import Gradients, differentiate
from tilebook.contract.loading import import_file
from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.errors import KernelError
from tilebook.pytorch.registry import identifier


def run(text: str, exported: Sequence[Exported]) -> int:
    """Returns the number of cases."""
    gradients = {each.operator: each.gradients for each in exported}
    # A launch may refuse a standard case.
    chosen = [one for one in selection.checks(list(gradients), "emu") if not isinstance(one.case, StandardCase)]
    with tempfile.TemporaryDirectory(prefix="tilebook-") as folder, private.intercept(emu.run_kernel):
        (file := Path(folder, "exported.py")).write_text(text, encoding="utf-8")
        for operator, case, dtype in chosen:
            try:
                function = getattr(import_file(file), identifier(operator.name))
                problem = _problem(
                    operator,
                    function,
                    operator.arguments(case, dtype),
                    gradients[operator] if case.check_gradients else None,
                )
            except Exception as error:
                problem = repr(error)
            if problem:
                raise KernelError(
                    f"Nothing was written, as the exported {operator.name} fails the case {case.name}: {problem}\n"
                    "See that the sample passes `tilebook check`, and that it changes no global from inside a function."
                )
    return len(chosen)


def _problem(
    operator: Operator, function: Callable[..., Any], arguments: Arguments, gradients: Gradients | None
) -> str | None:
    def judged(what: Operator, values: Arguments, give: Callable[[], Sequence[Tensor]]) -> str | None:
        judge = Judge(what, values, "emu")
        return judge.verdict(judge.attempt(0, _copying(give))).problem

    problem = judged(operator, arguments, lambda: as_tuple(function(**operator.named(arguments))))
    if problem or not gradients:
        return problem
    named = operator.named(arguments)
    leaves = {n: named[n].detach().requires_grad_() for n in gradients.of if _is_float(named[n])}
    outputs = as_tuple(function(**named | leaves))
    values = gradients.after(arguments, as_tuple((gradients.keeping or operator).infer(**named)))
    found = dict(
        zip(leaves, differentiate(outputs, values[1 : 1 + len(outputs)], [*leaves.values()]) or (), strict=True)
    )
    return judged(gradients, values, lambda: [found.get(name, torch.empty(0)) for name in gradients.of])


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _copying(give: Callable[[], Sequence[Tensor]]) -> Run:
    def copy(outputs: Sequence[Tensor]) -> None:
        for output, value in zip(outputs, give(), strict=True):
            output.copy_(value)

    return copy
