"""Compiles every kernel for a GPU that need not be here, and prints its global memory instructions as JSON.

test_compiles.py runs this in a process of its own, since the other tests put Triton in interpreter mode.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tilebook.core import call, catalog
from tilebook.cuda import launch

CAPABILITY = int(sys.argv[1])
found = {}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def compile_only(start, *arguments):
    compiled = start.kernel.warmup(*arguments, grid=(start.programs,), **start.fixed)
    instructions = re.findall(r"\b(?:ld\.global|st\.global|cp\.async)[\w.:]*", compiled.asm["ptx"])
    found.setdefault(label, []).append({"shared": compiled.metadata.shared, "instructions": instructions})


triton.runtime.driver.set_active(Driver())
launch.Launch.__call__ = compile_only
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
