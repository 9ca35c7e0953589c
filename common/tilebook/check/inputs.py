"""Makes a case's arguments, or says why this machine cannot."""

import math
import os

import torch

from tilebook.contract.backward import Gradients
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import Arguments, Case, Operator, as_tuple
from tilebook.errors import SetupError, TilebookError
from tilebook.runtime import call

# A check holds each tensor, its copy, and several fp64 tensors of its size.
_BYTES_PER_ELEMENT = 24


class CaseError(SetupError):
    """A case does not fit the spec's example."""


def arguments_for(
    operator: Operator, case: Case, dtype: torch.dtype, device: torch.device, mode: str | None = None
) -> Arguments:
    """For a backward that keeps tensors from the forward pass, that pass is run in `mode`."""
    if isinstance(operator, Gradients) and operator.keeping:
        arguments = arguments_for(operator.forward, case, dtype, device)
        return operator.after(arguments, call.call(operator.keeping, arguments, mode))
    inputs = f"inputs of {shape_name(case.shape)} {dtype_name(dtype)} for {operator.name}"
    if case.name == Case.CUSTOM and (need := _BYTES_PER_ELEMENT * _elements(operator, case, dtype)) > _memory(device):
        raise SetupError(
            f"Cannot make {inputs}: checking them takes {need / 1e9:,.0f} GB or more, and there are "
            f"{_memory(device) / 1e9:,.0f} GB. Give a smaller --shape."
        )
    try:
        return operator.arguments(case, dtype, device)
    except TilebookError:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, MemoryError) as error:
        raise CaseError(f"Cannot make {inputs}: {str(error).splitlines()[0]}") from None


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def _elements(operator: Operator, case: Case, dtype: torch.dtype) -> int:
    """In the arguments and the outputs, counted with nothing allocated."""
    try:
        arguments = operator.arguments(case, dtype, "meta")
        values = (*arguments, *as_tuple(operator.infer(**operator.named(arguments))))
    except Exception:  # the example reads its own values, or the sizes overflow; the real one says what is wrong
        return max(case.shape, default=1) * max(sorted(case.shape)[:-1], default=1) if math.prod(case.shape) else 0
    return sum(value.numel() for value in values if isinstance(value, torch.Tensor))


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
