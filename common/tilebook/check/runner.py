"""Checks one case, and gives the row that tables and JSON files are made of."""

import traceback
import warnings

import torch

from tilebook.check.verify import verify
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import Arguments, Case, Operator
from tilebook.errors import KernelError, SetupError, TilebookError
from tilebook.report import Row
from tilebook.runtime import backend_for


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
    backend = backend_for(mode)
    with warnings.catch_warnings(record=True) as caught, backend.notes() as notes:
        try:
            verdict = verify(operator, arguments, mode)
            problem = verdict.problem
            row |= verdict.figures
            if verdict.passed:
                row |= backend.measure(operator, arguments, at_length=model)
        except KernelError as error:
            problem = str(error)
        except TilebookError:
            raise
        except Exception:  # a bug in the sample's own Python
            problem = traceback.format_exc()
    notes |= {f"warning: {w.message}" for w in caught if w.category.__module__.startswith("tilebook")}
    return row | {"passed": problem is None, "problem": problem, "notes": sorted(notes)}
