"""The last step of a call: a named range for torch.profiler, and an entry for whoever is tracking."""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilebook.ascend import compiles
from tilebook.environment.torch_private import TorchDispatchMode, tree_leaves


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of an operator, as `track` lists it."""

    operator: str
    device: torch.device
    stream: Any  # the device's current stream; None on the CPU
    output_bytes: int
    workspace_bytes: int  # the most memory that the launch held at once, beside its inputs and outputs
    compiles: int = 0  # the PyPTO kernels that an Ascend chip compiled for it, or would have


# One list for each open `track` block. While there is none, a call pays for one look at this.
trackers: dict[object, list[Call]] = {}


@contextlib.contextmanager
def track() -> Iterator[list[Call]]:
    """Gives a list that grows by one `Call` for each operator call, from any thread, until the block ends."""
    key = object()
    trackers[key] = []
    try:
        yield trackers[key]
    finally:
        del trackers[key]


@contextlib.contextmanager
def recording(name: str, device: torch.device, outputs: Sequence[torch.Tensor]) -> Iterator[None]:
    """Record the launch that the block makes."""
    lists = list(trackers.values())
    workspace = _Workspace(device)
    with (
        torch.profiler.record_function(f"tilebook.{name}"),
        workspace if lists else contextlib.nullcontext(),
        compiles.counting() as compiled,
    ):
        yield
    if lists:
        stream = None if device.type == "cpu" else torch.get_device_module(device.type).current_stream(device)
        entry = Call(name, device, stream, sum(output.nbytes for output in outputs), workspace.peak, len(compiled))
        for calls in lists:
            calls.append(entry)


class _Workspace(TorchDispatchMode):
    """Watches the tensors that a launch makes, so that a sample need not declare its scratch memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.held, self.peak = device, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.device.type == "cpu" and _inside_emu():
            return result
        # torch.tensor() allocates below the dispatcher, and shows its result here as lift_fresh's argument.
        known = {} if func is torch.ops.aten.lift_fresh.default else self._storages((args, kwargs))
        for address, storage in self._storages(result).items():
            if address not in known:
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _release(self, size: int) -> None:
        self.held -= size

    def _storages(self, values: Any) -> dict[int, torch.UntypedStorage]:
        held = [v for v in tree_leaves(values) if isinstance(v, torch.Tensor | torch.UntypedStorage)]
        held = [getattr(v, "host", v) for v in held if v.device == self.device]  # a stand-in NPU's memory is the host's
        storages = [v.untyped_storage() if isinstance(v, torch.Tensor) else v for v in held]
        return {storage.data_ptr(): storage for storage in storages}


def _inside_emu() -> bool:
    """emu's tiles stand for the chip's own buffers, which are no workspace."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("tilebook.emu"):
        frame = frame.f_back
    return frame is not None
