"""Prints how long each CUDA call keeps the host busy, beside eager PyTorch and a bare Triton launch.

python3 scripts/host_time.py
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

from tilebook import cli, ops, report
from tilebook.bench.cuda import both_ways, host_time, refuse_interpreter
from tilebook.cuda.toolchain import tl, triton
from tilebook.runtime import cuda as backend

ROUNDS = 5
# Small shapes, so that the GPU keeps up: (label, function, shape, options of the spec's example).
CALLS: list[tuple[str, Any, tuple[int, ...], dict[str, Any]]] = [
    *((op.__name__, op, (64, 1024), {}) for op in (ops.silu, ops.gelu, ops.swiglu, ops.geglu, ops.softmax, ops.prelu)),
    ("rms_norm", ops.rms_norm, (64, 1024), {}),
    ("linspace", ops.linspace, (1000,), {}),
    ("softmax, split rows", ops.softmax, (8, 131072), {}),
    ("ffn, 1 token", ops.ffn, (1, 1024, 512), {}),
    ("ffn, 1 token, norm", ops.ffn, (1, 1024, 512), {"norm": True}),
    ("ffn, 512 tokens, norm", ops.ffn, (512, 1024, 512), {"norm": True}),
]
TRAINING = ", forward and backward"
CALLS += [
    ("rms_norm" + TRAINING, ops.rms_norm, (64, 1024), {}),
    ("ffn, 512 tokens" + TRAINING, ops.ffn, (512, 1024, 512), {}),
]


@triton.jit
def copy_kernel(out: tl.tensor, x: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < size), index < size)


def contenders(device: torch.device) -> dict[tuple[str, str], Callable[[], object]]:
    x, out = torch.zeros(2, 1024, device=device)
    runs: dict[tuple[str, str], Callable[[], object]] = {}
    runs["bare", "triton"] = lambda: copy_kernel[(1,)](out, x, 1024, BLOCK=1024)
    for label, function, shape, options in CALLS:
        operator = function.operator
        with device:
            named = operator.example(shape, torch.bfloat16, **options)
        if "device" in operator.parameters:
            named["device"] = device
        bound = operator.signature.bind(**named)
        runs[label, "ours"] = functools.partial(function, *bound.args, **bound.kwargs)
        runs[label, "eager"] = functools.partial(operator.eager, **operator.named(operator.bind(**named)))
        if label.endswith(TRAINING):
            named, upstream = operator.named(operator.bind(**named)), [torch.randn_like(function(**named))]
            for name, contender in ("ours", function), ("eager", operator.eager):
                runs[label, name] = both_ways(contender, named, upstream)
    return runs


def main() -> int:
    refuse_interpreter()
    device = backend.device()
    torch.cuda.set_device(device)
    runs = contenders(device)
    rounds = [{key: host_time(run) for key, run in runs.items()} for _ in range(1 + ROUNDS)][1:]  # the first compiles
    times = {key: statistics.median(one[key] for one in rounds) for key in runs}
    bare = times["bare", "triton"]
    cells = [
        (label, f"{times[label, 'ours']:.1f}", f"{times[label, 'ours'] - bare:+.1f}", f"{times[label, 'eager']:.1f}")
        for label, *_ in CALLS
    ]
    console = report.console(None)
    console.print(f"{backend.describe()}. A bare Triton launch takes {bare:.1f} µs.")
    console.print(report.table(("call", "µs", "above bare", "eager µs"), cells, left=1))
    return 0


if __name__ == "__main__":
    sys.exit(cli.plainly(main))
