"""torch.npu on the fake box. What happens there is appended to the file that FAKE_NPU_EVENTS names."""

import json
import os
import types
import warnings

import torch
from torch.utils._pytree import tree_leaves

from tilebook.hosting.standin import Npu, NpuTensor, operators

aten = torch.ops.aten
_LIKE = (aten.empty_like, aten.clone)


def record(event, **details):
    if path := os.environ.get("FAKE_NPU_EVENTS"):
        with open(path, "a") as file:
            print(json.dumps({"event": event, "pid": os.getpid(), **details}), file=file)


def applies(variable, index):
    """Whether the variable lists that device."""
    return str(index) in os.environ.get(variable, "").split(",")


class Box(Npu):
    class Stream(Npu.Stream):
        def wait_stream(self, other):
            record("wait", stream=self.npu_stream, after=other.npu_stream)

    def __init__(self):
        super().__init__()
        self.owner = None
        self.busy = set()  # devices with a kernel that nobody has waited for
        self.faults = []  # raised by the next synchronisation, as a chip's are

    def run(self, op, args, kwargs):
        self.init()
        name = op.overloadpacket.__name__
        if name == os.environ.get("FAKE_NPU_LACKS"):
            raise RuntimeError(f"call aclnn{name} failed, detail: not implemented for this dtype")
        if op.overloadpacket in _LIKE:
            kwargs = kwargs | {"memory_format": torch.contiguous_format}
        result = super().run(op, args, kwargs)
        if op.overloadpacket in _LIKE and isinstance(result, NpuTensor):
            operators.npu_format_cast_(result, operators.get_npu_format(args[0]))
        if name.rstrip("_") in ("remainder", "fmod") and tree_leaves(result)[0].dtype == torch.int64:
            record("int64 %")  # the chip does it on the vector unit, with no promised range
        return result

    def wrap(self, host, index):
        if host.dtype == torch.float64:
            record("fp64")
            warnings.warn("The NPU has no fp64, and uses fp32 in its place.", stacklevel=1)
            host = host.float()
        return super().wrap(host, index)

    def read_back(self, device):
        record("read", device=device.index, finished=device.index not in self.busy)

    def synchronize(self, device=None):
        record("synchronize", device=self.index_of(device))
        self.busy.discard(self.index_of(device))
        if self.faults:
            raise RuntimeError(self.faults.pop())

    def init(self):
        self.owner = self.owner or os.getpid()
        if self._is_in_bad_fork():
            raise RuntimeError("Cannot re-initialize NPU in forked subprocess.")

    def _is_in_bad_fork(self):
        return self.owner not in (None, os.getpid())

    def is_initialized(self):
        return self.owner == os.getpid()

    def device_count(self):
        return int(os.environ.get("FAKE_NPU_COUNT", "2"))

    def current_device(self):
        self.init()
        return super().current_device()

    def set_device(self, device):
        self.init()
        index = self.index_of(device)
        if not 0 <= index < self.device_count() or applies("FAKE_NPU_BROKEN", index):
            raise RuntimeError("NPU function error: SetDevice, error code is 507033\n" + "frame in libacl.so\n" * 40)
        super().set_device(index)

    def get_device_name(self, device=None):
        return os.environ.get("FAKE_NPU_NAME", "Ascend910B3")

    def get_device_properties(self, device=None):
        """Like an early torch_npu, it names no cores, unless FAKE_NPU_CORES gives the cube and vector ones."""
        cores = map(int, os.environ.get("FAKE_NPU_CORES", "").split())
        return types.SimpleNamespace(**dict(zip(("cube_core_num", "vector_core_num"), cores, strict=False)))
