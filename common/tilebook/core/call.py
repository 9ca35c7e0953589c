"""The one path of every call: check and infer (cached), allocate, pick the kernel, launch, record."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilebook.core import catalog
from tilebook.core.contract import Arguments, Operator, as_tuple
from tilebook.errors import UnsupportedError

Launch = Callable[..., None]

MODE_OF_DEVICE = {"npu": "npu", "cuda": "cuda", "cpu": "emu"}
_CACHED_SIGNATURES = 4096

# The operator whose PyPTO launch is under way; stored tilings are filed under it.
running: contextvars.ContextVar[Operator | None] = contextvars.ContextVar("running_operator", default=None)


class Layout(NamedTuple):
    """All that is needed to allocate an output again without asking the spec."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    pinned: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        pinned = tensor.device.type == "cpu" and tensor.is_pinned()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, pinned)

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.stride, dtype=self.dtype, device=self.device, pin_memory=self.pinned
        )


_layouts: dict[tuple[Any, ...], tuple[Layout, ...]] = {}


def signature(arguments: Arguments) -> tuple[Any, ...]:
    """Everything about the arguments that a spec's checks may depend on. The type keeps 4 apart from 4.0."""
    return tuple(
        [(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, torch.Tensor) else (type(a), a) for a in arguments]
    )


def allocate(operator: Operator, arguments: Arguments) -> Sequence[torch.Tensor]:
    """Check the arguments and return empty outputs. The spec is asked once for each signature."""
    try:
        key = (operator, signature(arguments))
        layouts = _layouts.get(key)
    except (TypeError, RuntimeError):  # a list or a sparse tensor, say: the spec accepts it or says why not
        return as_tuple(operator.infer(**operator.named(arguments)))
    if layouts is not None:
        return [layout.allocate() for layout in layouts]
    outputs = as_tuple(operator.infer(**operator.named(arguments)))
    if len(_layouts) >= _CACHED_SIGNATURES:
        _layouts.clear()
    _layouts[key] = tuple(Layout.of(output) for output in outputs)
    return outputs


@functools.cache
def _backend(mode: str) -> Callable[[Operator, Launch | None, Sequence[torch.Tensor], Arguments], None]:
    # Imported on demand: the CUDA path must work without pypto, and the Ascend path without Triton.
    if mode == "cuda":
        from tilebook.cuda import backend as cuda

        return cuda.launch
    from tilebook.ascend import backend as ascend

    def launch_pypto(op: Operator, kernel: Launch | None, outputs: Sequence[torch.Tensor], args: Arguments) -> None:
        token = running.set(op)
        try:
            with ascend.scope(mode, outputs[0].device):
                (kernel or catalog.launcher(op))(*outputs, *args)
        finally:
            running.reset(token)

    return launch_pypto


def launch(
    operator: Operator,
    outputs: Sequence[torch.Tensor],
    arguments: Arguments,
    mode: str | None = None,
    kernel: Launch | None = None,
) -> None:
    """Fill `outputs` on the current stream. `mode` follows the device unless given; `kernel` replaces the sample's."""
    device = outputs[0].device
    mode = mode or MODE_OF_DEVICE.get(device.type)
    if mode is None:
        if device.type == "meta":
            return
        raise UnsupportedError(f"{operator.name} has no kernel for {device}. Use an NPU, CUDA or CPU tensor.")
    if any(output.numel() for output in outputs):
        _backend(mode)(operator, kernel, outputs, arguments)


def call(operator: Operator, arguments: Arguments, mode: str | None = None) -> Any:
    """Run an operator on `arguments` (see Operator.bind) and return its output, or a tuple of several."""
    outputs = allocate(operator, arguments)
    launch(operator, outputs, arguments, mode)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
