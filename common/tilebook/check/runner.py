"""Checks one case, forward and backward, and gives the row that tables and JSON files are made of."""

import traceback
import warnings
from collections.abc import Callable
from types import TracebackType

import torch
from torch import Tensor

from tilebook.check import dry_run, follow_up
from tilebook.check.inputs import CaseError, arguments_for, is_out_of_memory
from tilebook.check.passes import Extent, check_plain_and_fast
from tilebook.check.standard import StandardCase
from tilebook.check.verify import Judge, Verdict
from tilebook.contract import catalog, layout
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import Case, Operator
from tilebook.errors import ArgumentError, KernelError, SetupError, TilebookError, UnsupportedError
from tilebook.report import Row
from tilebook.runtime import backend_for

__all__ = ["arguments_for", "check"]

_STANDARD_WAYS_OUT = "Handle such an input, by a copy if need be, or refuse it with an ArgumentError in `infer`."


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
    seen: set[object] | None = None,
    on_failure: Callable[[str, TracebackType | None], None] | None = None,
) -> Row:
    """A wrong or broken kernel gives a failed row; bad usage or set-up raises.

    `model` adds what takes seconds: sim's modelled time, and a compile of the tiling that the largest calls use.
    Without `compiled`, a mode that has a quicker stand-in uses it, unless the case launches a kernel that is not in
    `seen`. That set grows by the kernels that the mode itself has run. `on_failure` gets the problem, and the
    place where a debugger should stop.
    """
    row: Row = {"op": operator.name, "case": case.name, "shape": list(case.shape), "dtype": dtype_name(dtype)}
    stand_in = backend_for(mode).rehearsal or mode
    used, kernels, gradients = mode if compiled else stand_in, None, gradients and case.check_gradients
    verdict, notes, named = Verdict(None, {}), set[str](), {}
    with warnings.catch_warnings(record=True) as caught:
        try:
            arguments = arguments_for(operator, case, dtype, device, used)
            row["shape"] = row["shape"] or next((list(v.shape) for v in arguments if isinstance(v, Tensor)), [])
            judge = Judge(operator, arguments, mode)
            named = judge.named
            if stand_in != mode:
                kernels = dry_run.kernels_of(judge, stand_in, gradients)
                if seen is not None and (compiled or not kernels <= seen):
                    used = mode
                    seen |= kernels
            judge.mode = used
            # A standard case has another's sizes, whose other tilings have been tried, so the default run spares them.
            extent = Extent(gradients, other_tilings=compiled or not isinstance(case, StandardCase), at_length=model)
            verdict = check_plain_and_fast(judge, used, extent, notes)
            if verdict.passed:
                row |= {} if backend_for(mode).cuda else {"compiles": dry_run.compiles_of(judge, stand_in, gradients)}
                with backend_for(used).notes() as said:
                    row |= backend_for(used).measure(operator, arguments, at_length=model)
                notes |= said
        except Exception as error:
            is_refusal = isinstance(error, ArgumentError | UnsupportedError) and not isinstance(error, SetupError)
            if isinstance(case, StandardCase) and is_refusal:
                notes.add(f"refused: {error}")  # clearly, which is an operator's right
                kernels = set()
            else:
                verdict.problem, verdict.evidence = _problem(error, operator, case), error
    if verdict.problem and isinstance(case, StandardCase):
        verdict.problem += f"\nThe check adds this case to every operator. {_STANDARD_WAYS_OUT}"
    if verdict.problem and on_failure:
        on_failure(verdict.problem, follow_up.stop_of(verdict.evidence, operator.folder, named))
    notes |= {_as_note(w) for w in caught if w.category.__module__.startswith("tilebook")}
    notes |= {f"in {used} only"} if used != mode and kernels != set() else set()
    row |= {"device_code": used == mode and bool(kernels)} if mode == "sim" else {}
    return row | {
        **verdict.figures,
        "mode": mode,
        "outputs": [output | {"dtype": dtype_name(output["dtype"])} for output in verdict.outputs],
        "passed": verdict.passed,
        "problem": verdict.problem,
        "notes": sorted(notes),
    }


def _as_note(warning: warnings.WarningMessage) -> str:
    """A note's kind stands in brackets, as emu's own warnings have it."""
    kind = warning.category.__name__.removesuffix("Warning").lower()
    return f"warning: {warning.message}" + ("" if hasattr(warning.message, "kind") else f" [{kind}]")


def _problem(error: Exception, operator: Operator, case: Case) -> str:
    """What to report of the exception in hand. One that is no fault of the sample's is raised again."""
    if isinstance(error, KernelError):
        return str(error)
    if is_out_of_memory(error):
        raise SetupError(
            f"Out of memory in the check of {operator.name} {shape_name(case.shape)}. Use a smaller shape."
        ) from None
    if not isinstance(error, TilebookError):
        return traceback.format_exc()  # a bug in the sample's own Python
    # A case that --set has changed is no longer the same object, and is then the command line's fault.
    is_fasts = any(case is each for each in catalog.fast_cases(operator))
    if isinstance(error, ArgumentError | CaseError) and is_fasts:
        return f"{error}\nThis case is in fast/cases.py. {catalog.edit_or_delete(operator.folder / layout.FAST)}"
    raise error
