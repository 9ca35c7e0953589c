"""Streams, events and graphs. The stand-in finishes each piece of work at once, so only a graph has any to hold."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_handles = itertools.count(5000)


def _npu() -> Any:
    return torch.npu  # type: ignore[attr-defined]


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        """Milliseconds on the host, which say nothing of a chip."""
        return (end._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        """There is never anything to wait for."""

    synchronize = wait


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, *, handle: int | None = None) -> None:
        self.device = torch.device("npu", _npu().index_of(device))
        self.npu_stream = self.stream_id = handle or next(_handles)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.npu_stream == other.npu_stream

    def __hash__(self) -> int:
        return self.npu_stream

    def wait_stream(self, other: "Stream") -> None:
        """There is never anything to wait for."""

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        _npu().synchronize(self.device)


class NPUGraph:
    """As on a chip, capture runs nothing, and each replay works on the memory that the capture saw."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], Any]] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps, _npu().capturing = [], self

    def capture_end(self) -> None:
        _npu().capturing = None

    def replay(self) -> None:
        for step in self.steps:
            _npu().submit(step)

    def reset(self) -> None:
        self.steps = []

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def capture(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Keep an operator on host tensors for the replays, and give the tensors that will hold its results."""
        if op.is_view or torch.Tag.inplace_view in op.tags or op.name().startswith("aten::empty"):
            return op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        shells = {id(tensor): torch.empty_like(tensor, device="meta") for tensor in tensors}
        given = {id(shells[id(tensor)]): tensor for tensor in tensors}
        shell_args, shell_kwargs = tree_map_only(torch.Tensor, lambda tensor: shells[id(tensor)], (args, kwargs))
        shaped = op(*shell_args, **(shell_kwargs | {"device": "meta"} if "device" in kwargs else shell_kwargs))

        def holder(shell: torch.Tensor) -> torch.Tensor:
            if id(shell) not in given:
                return torch.zeros_like(shell, device="cpu")
            return given[id(shell)].resize_(shell.shape) if not given[id(shell)].numel() else given[id(shell)]

        results = tree_map_only(torch.Tensor, holder, shaped)
        self.steps.append(functools.partial(_run_into, results, op, args, kwargs))
        return results


def _run_into(results: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    with torch.inference_mode():  # the capture may have been made in it
        tree_map(lambda kept, new: kept is new or kept.copy_(new), results, op(*args, **kwargs))


@contextlib.contextmanager
def graph(npu_graph: NPUGraph, pool: Any = None, stream: Stream | None = None, **options: Any) -> Iterator[None]:
    with _npu().stream(stream or _npu().Stream()):
        npu_graph.capture_begin()
        try:
            yield
        finally:
            npu_graph.capture_end()
