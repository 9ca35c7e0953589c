"""The stand-in's `torch.npu`. It is a class so that the tests' fake box can give it a real box's habits."""

import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilebook.errors import UnsupportedError
from tilebook.hosting.standin import streams
from tilebook.hosting.standin.arithmetic import compute
from tilebook.hosting.standin.tensor import NpuTensor, aten

MOST_DEVICES = 16  # of an Atlas A3
ND = 2  # torch_npu's number for the plain memory format


class Missing(UnsupportedError, AttributeError):
    """Also an AttributeError, so that a script which asks with `hasattr` takes its other path."""


def missing(name: str) -> Missing:
    return Missing(
        f"the stand-in NPU has no {name}. Compute it with plain PyTorch, or assign a function of your own to that "
        "name first. docs/emu.md lists what there is."
    )


def _no_effect(*args: Any, **kwargs: Any) -> None:
    """A setting of the chip's runtime, with no bearing on values."""


class Npu(types.ModuleType):
    Event, Stream, NPUGraph = streams.Event, streams.Stream, streams.NPUGraph
    graph = staticmethod(streams.graph)
    empty_cache = set_compile_mode = set_option = reset_peak_memory_stats = staticmethod(_no_effect)
    set_device_limit = set_stream_limit = reset_stream_limit = staticmethod(_no_effect)

    def __init__(self, count: int = 1) -> None:
        super().__init__("torch_npu.npu")
        self.count, self.generator = count, torch.Generator()
        self.seed()
        self.capturing: streams.NPUGraph | None = None
        self.formats: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.filled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # those that an operator has written
        self.config, self.matmul, self.conv = (types.SimpleNamespace() for _ in range(3))
        self.config.allow_internal_format = self.matmul.allow_hf32 = self.conv.allow_hf32 = False
        self._thread = threading.local()  # as on a real box, each thread starts on device 0 and its default stream

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else missing(f"torch.npu.{name}")

    # Work

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of PyTorch's operators that has a tensor, or a `device`, on the NPU."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
        if len(devices) > 1 and op is not aten.copy_.default and "index" not in op.name():
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}.")
        source = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        target: Any = kwargs.get("device") or (args[0].device if op is aten.copy_.default else source)
        if source and (target.type == "cpu" or op is aten._local_scalar_dense.default):
            self.read_back(source)
        if target.type == "npu" and "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu")}
        given = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, NpuTensor)}
        args, kwargs = tree_map_only((NpuTensor, torch.UntypedStorage), lambda held: held.host, (args, kwargs))
        results = (
            self.capturing.capture(op, args, kwargs) if self.capturing else compute(op, args, kwargs, self.generator)
        )

        def on_device(host: torch.Tensor) -> torch.Tensor:
            if not op.is_view and "empty" not in op.name():
                self.filled.add(host.untyped_storage())
            if id(host) not in given:
                return self.wrap(host, self.index_of(target))
            given[id(host)].follow_host()
            return given[id(host)]

        return tree_map_only(torch.Tensor, on_device, results) if target.type == "npu" else results

    def wrap(self, host: torch.Tensor, index: int) -> NpuTensor:
        return NpuTensor(host, index)

    def read_back(self, device: torch.device) -> None:
        """The host is about to read values from `device`."""
        if self.capturing:
            raise RuntimeError("A tensor cannot be read back from the NPU while a graph is being captured.")

    def submit(self, work: Callable[[], Any]) -> None:
        """Do it now, or at each replay of the graph that is being captured."""
        if self.capturing:
            self.capturing.steps.append(work)
        else:
            work()

    def synchronize(self, device: Any = None) -> None:
        """All work is done by the time that its call returns."""

    # Devices

    def init(self) -> None:
        """There is nothing to start."""

    def is_initialized(self) -> bool:
        return self.is_available()

    def _is_in_bad_fork(self) -> bool:
        return False

    def is_available(self) -> bool:
        return self.device_count() > 0

    def device_count(self) -> int:
        return self.count

    def index_of(self, device: Any) -> int:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index

    def current_device(self) -> int:
        return getattr(self._thread, "device", 0)

    def set_device(self, device: Any) -> None:
        """Any chip that the script's own box may have will do, whatever `device_count` says."""
        if not 0 <= (index := self.index_of(device)) < MOST_DEVICES:
            raise RuntimeError(f"There is no NPU {index}: a box has devices 0 to {MOST_DEVICES - 1} at most.")
        self._thread.device = index

    @contextlib.contextmanager
    def device(self, device: Any) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def get_device_name(self, device: Any = None) -> str:
        return "Ascend910B1 (stand-in, no chip)"

    def get_soc_version(self) -> int:
        return 220  # torch_npu's number for the 910B1

    def memory_allocated(self, device: Any = None) -> int:
        """The values are all on the host."""
        return 0

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated

    def get_device_properties(self, device: Any = None) -> Any:
        """Those of the chip that PyPTO assumes."""
        name = self.get_device_name(device)
        return types.SimpleNamespace(name=name, total_memory=64 * 2**30, cube_core_num=24, vector_core_num=48)

    def is_bf16_supported(self) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return []

    # Random numbers. All devices share one generator.

    def manual_seed(self, seed: int) -> None:
        self.generator.manual_seed((seed + 1) % 2**64)  # as on a chip, one seed gives other numbers than on the host

    def seed(self) -> None:
        self.generator.seed()

    manual_seed_all, seed_all = manual_seed, seed

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return self.generator.get_state()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        self.generator.set_state(state)

    # Streams

    def default_stream(self, device: Any = None) -> streams.Stream:
        """Device N's has the handle 1000 + N."""
        return self.Stream(device, handle=1000 + self.index_of(device))

    def current_stream(self, device: Any = None) -> streams.Stream:
        return vars(self._thread).get(f"stream {self.index_of(device)}") or self.default_stream(device)

    def set_stream(self, stream: streams.Stream) -> None:
        vars(self._thread)[f"stream {stream.device.index}"] = stream

    @contextlib.contextmanager
    def stream(self, stream: streams.Stream | None) -> Iterator[None]:
        stream = stream or self.current_stream()
        before = self.current_stream(stream.device)
        with self.device(stream.device):
            self.set_stream(stream)
            try:
                yield
            finally:
                self.set_stream(before)

    def is_current_stream_capturing(self) -> bool:
        return self.capturing is not None

    def graph_pool_handle(self) -> tuple[int, int]:
        return 0, 0
