"""Compiles every kernel for a GPU that need not be here, and prints facts about each as JSON.

test_compiles.py runs this in a process of its own, since the other tests put Triton in interpreter mode.
"""

import json
import math
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.cuda import launch
from tilebook.runtime import call

CAPABILITY = int(sys.argv[1])
found, launches = {}, []


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 7

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


class Launcher:
    """Triton's own, but for the call into the driver: that only notes what it was given."""

    __call__ = CudaLauncher.__call__
    num_ctas = 1

    def __init__(self, compiled):
        self.compiled = compiled

    def __getattr__(self, name):
        return getattr(self.compiled.metadata, name)

    def launch(self, *arguments):
        grid_to_metadata, values = arguments[:10], arguments[13:]
        launches.append((self.compiled, grid_to_metadata, [v.data_ptr() if torch.is_tensor(v) else v for v in values]))


def load(compiled):
    compiled.module = compiled.function = id(compiled)
    compiled._run = Launcher(compiled)


def launch_twice(start, *arguments, once=launch.Launch.__call__):
    once(start, *arguments)
    with mock.patch.object(start.kernel, "run", wraps=start.kernel.run) as through_triton:
        once(start, *arguments)
    first, second = launches[-2:]
    compiled = second[0]
    found.setdefault(label, []).append(
        {
            "name": compiled.name,
            "shared": compiled.metadata.shared,
            "instructions": re.findall(r"\b(?:ld\.global|st\.global|cp\.async)[\w.:]*", compiled.asm["ptx"]),
            # The largest tile that moves between threads through shared memory.
            "relaid": max(
                map(elements, re.findall(r"convert_layout \S+ : tensor<([\dx]+)x", compiled.asm["ttgir"])), default=0
            ),
            "repeats_alike": first == second,
            "remembered": not through_triton.called,
        }
    )


def elements(shape):
    return math.prod(map(int, shape.split("x")))


triton.runtime.driver.set_active(Driver())
triton.compiler.CompiledKernel._init_handles = load
launch.current_gpu, launch.current_gpu_stream = Driver().get_current_device, Driver().get_current_stream
launch.Launch.__call__ = launch_twice
launch.gpu = lambda device: launch.Gpu(132, divmod(CAPABILITY, 10), int(sys.argv[2]))
torch.mm = torch.addmm = lambda *args, out, **scales: out
torch.Tensor.addmm_ = lambda out, *args, **scales: out

for label in sys.argv[3:]:
    name, shape, dtype, *flags = label.split(":")
    if "untried" in flags:
        triton.__version__ = "99.0.0"
    (operator,) = catalog.select(name)
    operator = catalog.plain(operator) if "plain" in flags else operator
    with torch.device("meta"):
        options = {"bias": True, "norm": True} if name == "ffn" else {}
        named = operator.example(tuple(map(int, shape.split("x"))), getattr(torch, dtype), **options)
    # Never read or written, so these take no memory.
    named = {key: torch.empty_like(v, device="cpu") if torch.is_tensor(v) else v for key, v in named.items()}
    arguments = operator.bind(**named)
    if "backward" in flags:
        operator = gradients_of(operator)
        outputs = call.allocate(operator.keeping or operator.forward, arguments)
        if operator.keeping:
            catalog.launcher(operator.keeping, cuda=True)(*outputs, *arguments)
        arguments = (operator.needed(arguments), *outputs, *arguments)
    launches.clear()
    catalog.launcher(operator, cuda=True)(*call.allocate(operator, arguments), *arguments)
    if "plain" in flags:  # those launch in Triton's own way
        found[label] = [{"shared": compiled.metadata.shared} for compiled, *_ in launches]
print(json.dumps(found))
