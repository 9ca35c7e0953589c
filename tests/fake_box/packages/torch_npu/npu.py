"""torch.npu: devices and streams. What happens on them is appended to the file that FAKE_NPU_EVENTS names."""

import contextlib
import itertools
import json
import os
import threading

_thread = threading.local()  # as on a real box, each thread starts on device 0 and its default stream
_owner = None
_handles = itertools.count(5000)
busy = set()  # devices with a kernel that nobody has waited for
faults = []  # raised by the next synchronisation, as a chip's are


def record(event, **details):
    if path := os.environ.get("FAKE_NPU_EVENTS"):
        with open(path, "a") as file:
            print(json.dumps({"event": event, "pid": os.getpid(), **details}), file=file)


def init():
    global _owner
    _owner = _owner or os.getpid()
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize NPU in forked subprocess.")


def _is_in_bad_fork():
    return _owner not in (None, os.getpid())


def is_initialized():
    return _owner == os.getpid()


def device_count():
    return int(os.environ.get("FAKE_NPU_COUNT", "2"))


def is_available():
    return device_count() > 0


def manual_seed_all(seed):
    """The fake draws its numbers from the host's generator."""


def get_amp_supported_dtype():
    return []


def index_of(device):
    index = getattr(device, "index", device)
    return current_device() if index is None else index


def current_device():
    init()
    return getattr(_thread, "device", 0)


def set_device(device):
    init()
    if not 0 <= index_of(device) < device_count() or os.environ.get("FAKE_NPU_BROKEN"):
        raise RuntimeError("NPU function error: SetDevice, error code is 507033\n" + "frame in libascendcl.so\n" * 40)
    _thread.device = index_of(device)


@contextlib.contextmanager
def device(target):
    before = current_device()
    set_device(target)
    try:
        yield
    finally:
        set_device(before)


def get_device_name(device=None):
    return os.environ.get("FAKE_NPU_NAME", "Ascend910B3")


def synchronize(device=None):
    record("synchronize", device=index_of(device))
    busy.discard(index_of(device))
    if faults:
        raise RuntimeError(faults.pop())


class Stream:
    def __init__(self, handle=None):
        self.npu_stream = handle or next(_handles)

    def __eq__(self, other):
        return self.npu_stream == other.npu_stream

    def wait_stream(self, other):
        record("wait", stream=self.npu_stream, after=other.npu_stream)


def current_stream():
    """Device N's default stream has the handle 1000 + N."""
    return vars(_thread).setdefault("streams", {}).get(current_device()) or Stream(1000 + current_device())


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    _thread.streams[current_device()] = chosen
    try:
        yield
    finally:
        _thread.streams[current_device()] = before


def is_current_stream_capturing():
    return False
