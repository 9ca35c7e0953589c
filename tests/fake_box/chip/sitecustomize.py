"""Gives PyPTO a chip: with this folder on PYTHONPATH, it imports without CANN's libraries and launches into emu.

Only the last step, the C++ launch, is replaced. PyPTO's own call still checks the devices and picks the stream.
"""

import contextvars
import importlib.machinery
import os
import sys
import threading

_one_launch = threading.Lock()
_compiled = set()


def launch(kernel, stream, tensors, annotations):
    import torch
    from torch_npu import get_npu_format, habits, npu

    from tilebook import emu

    if not _one_launch.acquire(blocking=False):
        raise AssertionError("two threads are in PyPTO's launch at once")
    try:
        assert all(tensor.device.type == "npu" and tensor.is_contiguous() for tensor in tensors)
        hosts, index = [tensor.host for tensor in tensors], tensors[0].device.index
        if os.environ.get("FAKE_NPU_COMPILES"):
            compile_in_this_process(kernel, hosts, annotations)
        else:
            os.makedirs(f"{os.environ.get('TILE_FWK_OUTPUT_DIR', 'output')}/output_0_{os.getpid()}_0", exist_ok=True)
        for place, tensor in enumerate(tensors):
            if get_npu_format(tensor) not in (0, 1, 2, 30):  # read as plain rows it is rubbish, and writes go astray
                hosts[place] = torch.ones_like(tensor.host)
        habits.record(
            "launch", kernel=kernel.__name__, device=index, current_device=npu.current_device(), stream=stream
        )
        # In a context of its own, or emu's count of compiles would be added to the npu mode's.
        contextvars.Context().run(emu.run_kernel, kernel, tuple(hosts), kernel.kwargs)
        if habits.applies("FAKE_NPU_WRONG", index):
            hosts[-1].view(-1)[0] += 1
        npu.busy.add(index)
        if fault := os.environ.get("FAKE_NPU_FAULT"):
            npu.faults.append(fault)
    finally:
        _one_launch.release()


def compile_in_this_process(kernel, hosts, annotations):
    """As the real launch does, so that a failure is PyPTO's own and spoils or ends the process."""
    import pypto

    key = kernel, repr(kernel.kwargs), *((host.shape, host.dtype) for host in hosts)
    if key in _compiled:
        return
    options = kernel._runtime_options
    kernel._runtime_options = {**options, "run_mode": pypto.RunMode.SIM.value}
    kernel._run_with_cpu = lambda *_: None
    try:
        kernel._execute_kernel(hosts, annotations)
        _compiled.add(key)
    finally:
        kernel._runtime_options = options


class PyptoWithoutCann(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "pypto" else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        home = os.environ.pop("ASCEND_HOME_PATH", None)
        try:
            super().exec_module(module)
        finally:
            if home is not None:
                os.environ["ASCEND_HOME_PATH"] = home
        module.pypto_impl.LaunchKernelTorch = launch


sys.meta_path.insert(0, PyptoWithoutCann)
