"""Checks one case, forward and backward, and gives the row that tables and JSON files are made of."""

import traceback
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from tilebook.check.inputs import arguments_for, is_out_of_memory
from tilebook.check.launches import examine
from tilebook.check.verify import PREFILLS, Judge, Verdict, verify
from tilebook.contract import catalog
from tilebook.contract.backward import Gradients, gradients_of
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import Arguments, Case, Operator
from tilebook.errors import KernelError, SetupError, TilebookError
from tilebook.report import Row
from tilebook.runtime import backend_for

__all__ = ["arguments_for", "check"]


def check(
    operator: Operator,
    case: Case,
    dtype: torch.dtype,
    mode: str,
    device: torch.device,
    model: bool = False,
    *,
    gradients: bool = True,
    compiled: bool = True,
) -> Row:
    """A wrong or broken kernel gives a failed row; bad usage or set-up raises.

    `model` adds what takes seconds: sim's modelled time, and a compile of the tiling that the largest calls use.
    Without `compiled`, a mode that has a quicker stand-in uses it.
    """
    row: Row = {"op": operator.name, "case": case.name, "shape": list(case.shape), "dtype": dtype_name(dtype)}
    used = mode if compiled else backend_for(mode).rehearsal or mode
    backend, outputs = backend_for(used), []
    with warnings.catch_warnings(record=True) as caught, backend.notes() as notes:
        try:
            arguments = arguments_for(operator, case, dtype, device, used)
            row["shape"] = row["shape"] or next((list(v.shape) for v in arguments if isinstance(v, Tensor)), [])
            judge = Judge(operator, arguments, used)
            verdict, attempt = examine(judge, used, at_length=model)
            row, outputs = row | verdict.figures, verdict.outputs
            if verdict.passed and gradients and case.check_gradients and (backward := gradients_of(operator)):
                verdict = _check_gradients(backward, judge, attempt.outputs, used, notes)
                outputs += verdict.outputs
            problem = verdict.problem
            if verdict.passed:
                row |= backend.measure(operator, arguments, at_length=model)
        except KernelError as error:
            problem = str(error)
        except TilebookError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise SetupError(
                    f"Out of memory in the check of {operator.name} {shape_name(case.shape)}. Use a smaller shape."
                ) from None
            problem = traceback.format_exc()  # a bug in the sample's own Python
    notes |= {f"warning: {w.message}" for w in caught if w.category.__module__.startswith("tilebook")}
    notes |= {f"in {used} only"} if used != mode else set()
    outputs = [output | {"dtype": dtype_name(output["dtype"])} for output in outputs]
    return row | {
        "mode": mode,
        "outputs": outputs,
        "passed": problem is None,
        "problem": problem,
        "notes": sorted(notes),
    }


def _check_gradients(
    backward: Gradients, forward: Judge, outputs: Sequence[Tensor], mode: str, notes: set[str]
) -> Verdict:
    arguments, formula = forward.arguments, backward.forward.backward
    if not backward.needed(arguments):
        return Verdict(None, {})
    for got, wanted in zip(outputs, forward.references, strict=True):
        if not wanted.is_floating_point() and not torch.equal(forward.comparable(got).long(), wanted.long()):
            notes.add("gradients not checked: the reference broke ties in another way")
            return Verdict(None, {})
    if callable(formula):
        return _check_formula(backward, backward.after(arguments, outputs), outputs, mode)
    if not catalog.kernel_file(backward.folder, backend_for(mode).cuda, backward=True):
        notes.add("no backward kernel")
        return Verdict(None, {})
    if backward.keeping:  # what it keeps is judged by the gradients that come of it
        judge = Judge(backward.keeping, arguments, mode)
        attempt = judge.attempt(PREFILLS[0])
        if problem := judge.verdict(attempt).problem:
            return Verdict(f"launch_keeping: {problem}", {})
        outputs = attempt.outputs
    return examine(Judge(backward, backward.after(arguments, outputs), mode), mode, at_length=False)[0]


def _check_formula(backward: Gradients, arguments: Arguments, outputs: Sequence[Tensor], mode: str) -> Verdict:
    """For a `backward` that is a Python function."""
    forward, formula = backward.forward, backward.forward.backward
    grads, own = arguments[1 : 1 + len(outputs)], arguments[1 + len(outputs) :]

    def run(gradients: Sequence[Tensor]) -> None:
        assert callable(formula)
        found = dict(zip(forward.parameters, formula(*grads, *outputs, *own), strict=False))
        for name, gradient in zip(backward.of, gradients, strict=True):
            if gradient.numel():
                gradient.zero_() if found.get(name) is None else gradient.copy_(found[name].sum_to_size(gradient.shape))

    return verify(backward, arguments, mode, run)
