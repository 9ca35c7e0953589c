"""The npu mode: PyPTO's own launch on the chip, on torch_npu's current stream."""

import atexit
import contextlib
import functools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilebook.ascend import npu_capture, npu_failure
from tilebook.environment import cann, compiler_files
from tilebook.environment.devices import count_npus, device_id, select_npu
from tilebook.environment.imports import import_torch_npu, installed_version
from tilebook.errors import KernelError, UnsupportedError
from tilebook.tiling import chip
from tilebook.tiling.chip import Chip

WARM_UPS = 2  # the first call compiles
BATCHES = 3
BATCH_SECONDS = 0.02  # long beside a synchronisation
MOST_CALLS_IN_A_BATCH = 200

# PyPTO's compiler is one for the process, and a kernel's launch buffers are one for all its callers.
_launch_lock = threading.RLock()
_last_stream: dict[int, Any] = {}  # by the chip, of which a process has one
_spoiled = threading.Event()


@functools.cache
def _runtime() -> Any:
    """torch.npu, on a box that has all that a launch needs. Without CANN, PyPTO loads a stub that computes nothing."""
    cann.require_home()
    runtime = import_torch_npu().npu
    cann.require_pto_isa()
    return runtime


def device() -> torch.device:
    """Check the box, and make the chip that TILE_FWK_DEVICE_ID names the current device."""
    device_id()
    _runtime()
    return torch.device("npu", select_npu())


def device_count() -> int:
    _runtime()
    return count_npus()


@functools.cache
def _compiler_files() -> compiler_files.CompilerFiles:
    files = compiler_files.CompilerFiles()
    os.environ[compiler_files.VARIABLE] = str(files.folder)
    atexit.register(files.clear)
    return files


@functools.cache
def chip_of(device: torch.device) -> Chip:
    """torch_npu reports the cores from its release 7.2 on. Before that, the chip's name has to tell."""
    name = _runtime().get_device_name(device.index)
    cubes = vectors = 0
    with contextlib.suppress(AttributeError, RuntimeError):
        properties = _runtime().get_device_properties(device.index)
        cubes, vectors = properties.cube_core_num, properties.vector_core_num
    model = name.removeprefix("Ascend").partition("-")[0]  # a 910B4-1 is a 910B4 with more memory
    cubes = cubes or chip.CUBE_CORES_OF.get(model, chip.CUBE_CORES)
    return Chip(cubes, vectors or 2 * cubes, name)


def describe() -> str:
    index = _runtime().current_device()
    return (
        f"{_runtime().get_device_name(index)} (npu:{index}), CANN {cann.version() or 'of unknown version'}, "
        f"PyPTO {installed_version('pypto')}, torch {torch.__version__}, torch_npu {import_torch_npu().__version__}"
    )


@contextlib.contextmanager
def scope(device: torch.device) -> Iterator[None]:
    """Goes round every launch. PyPTO takes the current device's stream, so the tensors' device must be current."""
    runtime = _runtime()
    with _launch_lock, runtime.device(_the_only(device)):
        files = _compiler_files()
        _follow_last_launch(runtime, device.index)
        try:
            yield
        except Exception as error:
            if failure := npu_failure.of_launch(error, files):
                _spoiled.set()
                raise failure from error
            raise


def launch(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """One kernel's call, inside `scope`."""
    npu_capture.launch(kernel, args, kwargs, _runtime().is_current_stream_capturing())


def _the_only(device: torch.device) -> torch.device:
    if _last_stream and device.index not in _last_stream:
        raise UnsupportedError(
            f"This process has launched on npu:{next(iter(_last_stream))}, so it cannot launch on {device}: PyPTO "
            "keeps its streams and compiled kernels for the first chip alone. Start a process for each chip, as "
            "torchrun does, or move the tensors to the first."
        )
    return device


def _follow_last_launch(runtime: Any, index: int) -> None:
    """The lock orders launches on the host. This orders them on the chip, when they come on different streams."""
    stream, last = runtime.current_stream(), _last_stream.get(index)
    if last is not None and last != stream:
        if runtime.is_current_stream_capturing():  # a graph may not wait for work outside it
            return
        stream.wait_stream(last)
    _last_stream[index] = stream


def synchronize(device: torch.device | None = None) -> None:
    """Wait for the chip. Launches return at once, so this is where a kernel's fault on the chip comes to light."""
    runtime = _runtime()
    try:
        runtime.synchronize(device)
    except RuntimeError as error:
        _spoiled.set()
        raise npu_failure.on_chip(error) from error


def is_spoiled() -> bool:
    """Whether this process is past use. Nothing resets PyPTO after a failed compile, or a stream after a fault."""
    with contextlib.suppress(KernelError):
        synchronize()
    return _spoiled.is_set()


def time_us(fn: Callable[[], Any]) -> float:
    """The time of one call among many in a row, launch included: the median of a few batches."""

    def seconds_each(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            fn()
        synchronize()
        return (time.perf_counter() - start) / calls

    seconds_each(WARM_UPS)
    calls = min(1 + int(BATCH_SECONDS / seconds_each(1)), MOST_CALLS_IN_A_BATCH)
    return statistics.median(seconds_each(calls) for _ in range(BATCHES)) * 1e6
