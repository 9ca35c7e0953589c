"""Finds that a call is past the chip's limits before its launch has copied anything."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.contract import catalog
from tilebook.contract.operator import Arguments, Operator, stored_bytes
from tilebook.errors import UnsupportedError
from tilebook.runtime import backend_for
from tilebook.tiling import chip

_CHEAP_COPY_BYTES = 2**24


def has_costly_copy(arguments: Arguments) -> bool:
    """Whether an input is expanded, so that a contiguous copy could take far more memory than the caller has."""
    return any(
        isinstance(value, Tensor) and value.nbytes > stored_bytes(value) + _CHEAP_COPY_BYTES for value in arguments
    )


def rehearse(operator: Operator, outputs: Sequence[Tensor], arguments: Arguments) -> None:
    """Run the launch on tensors with no memory, and with no kernel, for the sake of what it refuses."""
    if not any(tensor.numel() for tensor in (*outputs, *(arguments[place] for place in operator.changed_places))):
        return  # there will be no launch
    backend, values = backend_for("emu"), [on_meta(value) for value in (*outputs, *arguments)]
    launch = catalog.launcher(operator, False)
    with backend.kernels_off() as calls:
        try:
            backend.launch(operator, launch, torch.empty(0, device="meta"), values)
        except UnsupportedError:
            raise
        except Exception:  # it reads a value, say. The real launch decides.
            return
    for _, args, kwargs in calls:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and value.numel() > chip.MAX_ELEMENTS:
                raise UnsupportedError(
                    f"{operator.name} would give its kernel a tensor of {value.numel():,} elements, which is past the "
                    f"chip's {chip.MAX_ELEMENTS:,}. Split the input."
                )


def on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
