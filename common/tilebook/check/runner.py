"""Checks one case, and gives the row that tables and JSON files are made of."""

import contextlib
import traceback
import warnings

import torch

from tilebook.check.verify import verify
from tilebook.core import call
from tilebook.core.contract import Arguments, Case, Operator
from tilebook.core.dtypes import dtype_name, shape_name
from tilebook.errors import KernelError, SetupError, TilebookError
from tilebook.report import Row
from tilebook.tuning import choice


def arguments_for(operator: Operator, case: Case, dtype: torch.dtype, device: torch.device) -> Arguments:
    try:
        return operator.arguments(case, dtype, device)
    except TilebookError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, MemoryError) as error:
        raise SetupError(
            f"Cannot make inputs of {shape_name(case.shape)} {dtype_name(dtype)} for {operator.name}: "
            f"{str(error).splitlines()[0]}"
        ) from None


def check(
    operator: Operator, case: Case, dtype: torch.dtype, mode: str, device: torch.device, model: bool = False
) -> Row:
    """A wrong or broken kernel gives a failed row; bad usage or set-up raises. `model` adds sim's modelled cycles."""
    arguments = arguments_for(operator, case, dtype, device)
    first = next((value for value in arguments if isinstance(value, torch.Tensor)), None)
    row: Row = {
        "op": operator.name,
        "case": case.name,
        "shape": list(case.shape or (() if first is None else first.shape)),
        "dtype": dtype_name(dtype),
        "mode": mode,
    }
    choice.forget_sizes()
    notes: set[str] = set()
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        if mode == "sim":
            from tilebook.ascend import backend

            notes = stack.enter_context(backend.notes())
        try:
            verdict = verify(operator, arguments, mode)
            problem = verdict.problem
            row |= verdict.figures
            if verdict.passed:
                row |= _speed(operator, arguments, mode, model, notes)
        except KernelError as error:
            problem = str(error)
        except TilebookError:
            raise
        except Exception:  # a bug in the sample's own Python
            problem = traceback.format_exc()
    notes |= {f"warning: {w.message}" for w in caught if w.category.__module__.startswith("tilebook")}
    return row | {"passed": problem is None, "problem": problem, "notes": sorted(notes)}


def _speed(operator: Operator, arguments: Arguments, mode: str, model: bool, notes: set[str]) -> Row:
    if mode == "npu":
        from tilebook.ascend import npu

        named = operator.named(arguments)
        times: Row = {"time_us": npu.time_us(lambda: call.call(operator, arguments, mode)), "peers_us": {}}
        with contextlib.suppress(RuntimeError):  # torch_npu lacks some operators in some dtypes
            times["peers_us"]["torch_npu"] = npu.time_us(lambda: operator.eager(**named))
        return times
    if mode == "sim" and model:
        from tilebook.ascend import backend, costmodel

        try:
            return {"cycles": costmodel.model(backend.kernel_calls(operator, arguments)).cycles}
        except KernelError as error:  # the kernel has compiled and passed, so this is the model's own failure
            notes.add(f"warning: no modelled time: {error}")
    return {}
