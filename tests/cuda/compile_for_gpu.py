"""Compiles every kernel for a GPU that need not be here, and prints facts about each as JSON.

test_compiles.py runs this in a process of its own, since the other tests put Triton in interpreter mode.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tilebook.contract import catalog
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


def load(compiled):
    """In place of loading the code on a GPU: its launcher only notes what it was given."""

    def run(*arguments):
        grid_to_metadata, values = arguments[:6], arguments[9:]
        launches.append((compiled, grid_to_metadata, [v.data_ptr() if torch.is_tensor(v) else v for v in values]))

    compiled.module = compiled.function = id(compiled)
    compiled._run = run


def launch_twice(start, *arguments, once=launch.Launch.__call__):
    once(start, *arguments)
    once(start, *arguments)
    through_triton, remembered = launches[-2:]
    compiled = remembered[0]
    found.setdefault(label, []).append(
        {
            "shared": compiled.metadata.shared,
            "instructions": re.findall(r"\b(?:ld\.global|st\.global|cp\.async)[\w.:]*", compiled.asm["ptx"]),
            "repeats_alike": remembered == through_triton,
        }
    )


triton.runtime.driver.set_active(Driver())
triton.compiler.CompiledKernel._init_handles = load
launch.current_gpu, launch._current_stream = Driver().get_current_device, Driver().get_current_stream
launch.Launch.__call__ = launch_twice
launch.gpu = lambda device: launch.Gpu(132, divmod(CAPABILITY, 10), int(sys.argv[2]))
torch.mm = torch.addmm = lambda *args, out: out

for label in sys.argv[3:]:
    name, shape, dtype = label.split(":")
    (operator,) = catalog.select(name)
    with torch.device("meta"):
        options = {"bias": True, "norm": True} if name == "ffn" else {}
        named = operator.example(tuple(map(int, shape.split("x"))), getattr(torch, dtype), **options)
    # Never read or written, so these take no memory.
    named = {key: torch.empty_like(v, device="cpu") if torch.is_tensor(v) else v for key, v in named.items()}
    arguments = operator.bind(**named)
    catalog.launcher(operator, cuda=True)(*call.allocate(operator, arguments), *arguments)
print(json.dumps(found))
