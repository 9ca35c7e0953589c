"""The npu mode: PyPTO's own launch on the chip, on torch_npu's current stream. No chip has run this yet."""

import atexit
import contextlib
import functools
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilebook.ascend import npu_failure
from tilebook.ascend.compiler import KEEP_VARIABLE
from tilebook.environment import cann
from tilebook.environment.devices import device_id, select_npu
from tilebook.environment.imports import import_torch_npu, installed_version
from tilebook.errors import SetupError
from tilebook.tiling import chip
from tilebook.tiling.chip import Chip

WARM_UPS = 2  # the first call compiles
BATCHES = 3
BATCH_SECONDS = 0.02  # long beside a synchronisation
MOST_CALLS_IN_A_BATCH = 200

# PyPTO's compiler is one for the process, and a kernel's launch buffers are one for all its callers.
_launch_lock = threading.RLock()
_last_stream: dict[int, Any] = {}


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
    index = select_npu()
    _redirect_output()
    return torch.device("npu", index)


def _redirect_output() -> None:
    """PyPTO would leave up to 500 MB for each compile under ./output."""
    if os.environ.get("TILE_FWK_OUTPUT_DIR"):
        return
    if folder := os.environ.get(KEEP_VARIABLE):
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot make {folder}: {error.strerror}. Give --keep-output another folder.") from None
    else:
        folder = tempfile.mkdtemp(prefix="tilebook-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["TILE_FWK_OUTPUT_DIR"] = folder


@functools.cache
def chip_of(device: torch.device) -> Chip:
    name = _runtime().get_device_name(device.index)
    cubes = chip.CUBE_CORES_OF.get(name.removeprefix("Ascend"), chip.CUBE_CORES)
    return Chip(cubes, 2 * cubes, name)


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
    with _launch_lock, runtime.device(device):
        _follow_last_launch(runtime, device.index)
        try:
            yield
        except Exception as error:
            if failure := npu_failure.of_launch(error):
                raise failure from error
            raise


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
        raise npu_failure.on_chip(error) from error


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
