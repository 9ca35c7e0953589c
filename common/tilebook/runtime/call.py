"""The one path of every call: check and infer (cached), allocate, pick the kernel, launch, record."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.contract import catalog
from tilebook.contract.aliasing import unaliased
from tilebook.contract.operator import Arguments, Launch, Operator, as_tuple
from tilebook.environment.imports import STAND_IN_VERSION
from tilebook.environment.torch_private import profiling
from tilebook.errors import UnsupportedError
from tilebook.runtime import backend_for, is_cuda, limits, record, write_back
from tilebook.runtime.backend import Backend
from tilebook.runtime.layout import Layout

MODE_OF_DEVICE = {"npu": "npu", "cuda": "cuda", "cpu": "emu"}
_CACHED_SIGNATURES = 4096
_CACHED_FLOATS = 16  # for each signature

# For each signature, the outputs for each set of float values that the spec has accepted. A float may be new on
# every call, as linspace's ends are, so those are kept apart, where they push out no other signature.
_layouts: dict[tuple[Any, ...], dict[tuple[float, ...], tuple[Layout, ...]]] = {}


def signature(operator: Operator, arguments: Arguments) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    """Everything that the spec's answer may depend on, and the floats apart. The type keeps 1 apart from True."""
    key: list[Any] = [operator, torch.get_default_dtype()]
    floats = []
    for value in arguments:
        kind = type(value)
        if value is None or kind is str:
            key.append(value)
        elif kind is float:
            key.append(float)
            floats.append(value)
        elif kind is not int and isinstance(value, Tensor):  # isinstance is slow to say no
            key += (Tensor, value.shape, value.stride(), value.dtype, value.device)
        else:
            key.append((kind, value))
    if "device" in operator.parameters:
        key.append(_device_meant(arguments[operator.parameters.index("device")]))
    return tuple(key), tuple(floats)


def _device_meant(device: Any) -> Any:
    """What a `device` argument leaves to PyTorch's settings: None is the default device, "cuda" the current one."""
    if device is None:
        return torch.empty(0).device
    current_device = _current_device_query(device)
    return current_device and current_device()


@functools.cache
def _current_device_query(name: Any) -> Callable[[], int] | None:
    device = torch.device(name)
    if device.index is None and device.type not in ("cpu", "meta"):
        return lambda: getattr(torch, device.type).current_device()
    return None


def allocate(
    operator: Operator, arguments: Arguments, mode: str | None = None, kernel_map: Mapping[str, Launch] | None = None
) -> Sequence[Tensor]:
    """Check the arguments and return empty outputs. The spec is asked once for each signature."""
    try:
        key, floats = signature(operator, arguments)
        accepted = _layouts.get(key)
    except (TypeError, RuntimeError):  # a list or a sparse tensor, say: the spec accepts it or says why not
        key = None
    if key is not None and accepted and (layouts := accepted.get(floats)) is not None:
        return [layouts[0].allocate()] if len(layouts) == 1 else [layout.allocate() for layout in layouts]
    outputs = as_tuple(operator.infer(**operator.named(arguments)))
    if limits.has_costly_copy(arguments):
        device = operator.place(outputs, arguments).device.type
        if (
            device in MODE_OF_DEVICE
            and not is_cuda(mode or MODE_OF_DEVICE[device])
            and device not in (kernel_map or ())
        ):
            limits.rehearse(operator, outputs, arguments)
    if key is not None:
        if len(_layouts) >= _CACHED_SIGNATURES:
            _layouts.clear()
        if accepted is None or len(accepted) >= _CACHED_FLOATS:
            accepted = _layouts[key] = {}
        accepted[floats] = tuple([Layout.of(output) for output in outputs])
    return outputs


@functools.cache
def backend_of(device: torch.device) -> Backend | None:
    """Cached, as `device.type` builds a new string each time."""
    if device.type == "npu" and getattr(sys.modules.get("torch_npu"), "__version__", None) == STAND_IN_VERSION:
        return importlib.import_module("tilebook.runtime.standin").BACKEND  # on demand, as it needs pypto
    return backend_for(MODE_OF_DEVICE[device.type]).for_programs() if device.type in MODE_OF_DEVICE else None


def launch(
    operator: Operator,
    outputs: Sequence[Tensor],
    arguments: Arguments,
    mode: str | None = None,
    kernel: Launch | None = None,
) -> None:
    """Fill `outputs` on the current stream. `mode` follows the device unless given; `kernel` replaces the sample's."""
    first = outputs[0] if outputs else operator.place(outputs, arguments)
    backend = backend_for(mode) if mode else backend_of(first.device)
    if backend is None:
        if first.is_meta:
            return
        raise UnsupportedError(f"{operator.name} has no kernel for {first.device}. Use an NPU, CUDA or CPU tensor.")
    is_the_samples, kernel = kernel is None, kernel or catalog.launcher(operator, backend.cuda)
    has_work = first.numel() or any(output.numel() for output in outputs)
    if operator.check_values and first.is_cpu:
        operator.check_values(**operator.named(arguments))
    if operator.changes:
        arguments = arguments if first.is_meta else unaliased(operator.named(arguments), operator.changes)
        changed = [arguments[place] for place in operator.changed_places]
        has_work = has_work or any(tensor.numel() for tensor in changed)
        torch.autograd.graph.increment_version(changed)  # so that autograd notices a write to a tensor that it saved
        if has_work and not mode:  # a check names its mode, and must see the launch as it is
            # Triton's kernels can be switched off only for all threads at once.
            kernel = write_back.guarded(operator, kernel, (*outputs, *arguments), is_the_samples and not backend.cuda)
    if record.trackers or profiling():
        with record.recording(operator.name, first.device, outputs):
            if has_work:
                backend.launch(operator, kernel, first, (*outputs, *arguments))
    elif has_work:
        backend.launch(operator, kernel, first, (*outputs, *arguments))


def call(
    operator: Operator, arguments: Arguments, mode: str | None = None, kernel_map: Mapping[str, Launch] | None = None
) -> Any:
    """Run an operator on `arguments` (see Operator.bind) and return its output, a tuple of several, or None.

    `kernel_map` replaces the sample's kernel on the device types that it names.
    """
    outputs = allocate(operator, arguments, mode, kernel_map)
    kernel = kernel_map.get(operator.place(outputs, arguments).device.type) if kernel_map else None
    launch(operator, outputs, arguments, mode, kernel)
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
