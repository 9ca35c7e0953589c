"""Times the CUDA kernels beside eager PyTorch, torch.compile, Liger Kernel and FlagGems, in one run.

pip install liger-kernel flag-gems
python3 scripts/cuda_peers.py forward       # the specs' benchmarks
python3 scripts/cuda_peers.py backward      # the same, forward and backward together
python3 scripts/cuda_peers.py random        # ten seeded random shapes for each sample; add --backward for both passes
"""

import argparse
import functools
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

from tilebook import cli, ops, report
from tilebook.bench import cuda, plot, table
from tilebook.bench.measurement import Work
from tilebook.check import runner, selection
from tilebook.check.selection import Chosen
from tilebook.check.table import show_problems
from tilebook.runtime import cuda as backend
from tilebook.spec import Case

OPERATORS = ("silu", "gelu", "swiglu", "geglu", "softmax", "prelu", "rms_norm", "linspace", "ffn")
# (hidden, inner) of SmolLM2, Qwen, TinyLlama, Llama and Gemma models, and of GPT-2 and Phi-2, which have no gate.
GATED = [
    (576, 1536), (896, 4864), (1024, 3072), (1536, 8960), (2048, 5632), (2048, 8192), (2304, 9216), (2560, 9728),
    (3072, 8192), (3584, 18944), (4096, 11008), (4096, 14336), (5120, 13824), (5120, 27648), (8192, 28672),
]  # fmt: skip
UNGATED = [(768, 3072), (1024, 4096), (1600, 6400), (2560, 10240)]
LARGEST = 2**27  # elements in a random input


def with_gradient(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """FlagGems has separate operators for the two passes. backward(grad, x, y, **options) gives the gradient of x."""

    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, options: dict[str, Any]) -> Tensor:
            ctx.options, y = options, forward(x, **options)
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
            return backward(grad, *ctx.saved_tensors, **ctx.options), None

    return lambda x, **options: Both.apply(x, options)


def ffn_around(swiglu: Callable[..., Tensor], input: Tensor, **p: Any) -> Tensor:
    """cuBLAS for the products and a library's kernel between them, as in that library's own MLP."""
    if p["gate_up_proj_weight"] is None:
        raise NotImplementedError
    n = input
    if p["layernorm_weight"] is not None:
        n = F.layer_norm(input, input.shape[-1:], p["layernorm_weight"], p["layernorm_bias"], p["eps"])
    y = F.linear(swiglu(F.linear(n, p["up_fc_weight"]), F.linear(n, p["gate_up_proj_weight"])), p["down_proj_weight"])
    return y if p["residual_is"] == "none" else y + input


@functools.cache
def libraries() -> dict[str, dict[str, cuda.Function]]:
    import flag_gems as gems
    from liger_kernel.ops import LigerRMSNormFunction, LigerSiLUMulFunction, LigerSoftmaxFunction

    def liger_softmax(x: Tensor, dim: int) -> Tensor:
        if dim != -1:
            raise NotImplementedError
        return LigerSoftmaxFunction.apply(x)

    def gems_prelu(x: Tensor, weight: Tensor) -> Tensor:
        if x.requires_grad:
            raise NotImplementedError
        return gems.prelu(x, weight)

    return {
        "Liger": {  # its GeGLU has only the tanh form
            "swiglu": lambda gate, up: LigerSiLUMulFunction.apply(gate, up),
            "softmax": liger_softmax,
            "rms_norm": lambda x, weight, eps: LigerRMSNormFunction.apply(x, weight, eps),
            "ffn": functools.partial(ffn_around, LigerSiLUMulFunction.apply),
        },
        "FlagGems": {
            "silu": with_gradient(gems.silu, lambda grad, x, y: gems.silu_backward(grad, x)),
            "gelu": with_gradient(gems.gelu, lambda grad, x, y, **form: gems.gelu_backward(grad, x, **form)),
            "swiglu": lambda gate, up: gems.silu_and_mul(gate, up),
            "geglu": lambda gate, up, approximate: gems.gelu_and_mul(gate, up, approximate),
            "softmax": with_gradient(
                gems.softmax, lambda grad, x, y, dim: gems.softmax_backward(grad, y, dim, x.dtype)
            ),
            "prelu": gems_prelu,
            "rms_norm": lambda x, weight, eps: gems.rms_norm(x, weight.shape, weight, eps),
            "linspace": lambda start, end, steps, dtype, device, **_: gems.linspace(
                start, end, steps, dtype=dtype, device=device
            ),
            "ffn": functools.partial(ffn_around, gems.silu_and_mul),
        },
    }


def random_cases(seed: int) -> Iterator[Chosen]:
    """Sizes are even on a logarithmic scale, and half of the widths are rounded up to a multiple of 64."""
    draw = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    def matrix(widest: int) -> tuple[int, int]:
        width = size(64, widest)
        width += draw.choice([0, -width % 64])
        return size(8, min(LARGEST // width, 65536)), width

    def chosen(name: str, shape: tuple[int, ...], **options: Any) -> Chosen:
        dtype = draw.choice([bfloat16, bfloat16, float16, float16 if name == "ffn" else float32])
        return Chosen(getattr(ops, name).operator, Case("random", shape, **options), dtype)

    for _ in range(10):
        yield chosen(draw.choice(OPERATORS[:4]), matrix(32768))
        yield chosen("softmax", matrix(262144), dim=draw.choice([-1, -1, -1, -1, 0]))
        channels, side = size(3, 1024), size(4, 224)
        layout = draw.choice([torch.contiguous_format] * 2 + [torch.channels_last])
        batch = size(1, min(LARGEST // (channels * side**2), 256))
        yield chosen(
            "prelu", (batch, channels, side, side), x=functools.partial(Tensor.contiguous, memory_format=layout)
        )
        yield chosen("rms_norm", matrix(16384))
        yield chosen("linspace", (size(1000, LARGEST),))
        widths = draw.choice(GATED + UNGATED)
        options = {} if widths in GATED else {"gated": False, "bias": True, "act_mode": "gelu_tanh"}
        yield chosen("ffn", (size(1, 4096), *widths), **options)


def cases(kind: str, seed: int) -> list[Chosen]:
    if kind == "random":
        return sorted(random_cases(seed), key=lambda one: OPERATORS.index(one.operator.name))
    return [one for name in OPERATORS for one in selection.benchmarks(getattr(ops, name).operator, "cuda")]


def timed(one: Chosen, backward: bool, device: torch.device) -> report.Row:
    row = runner.check(*one, "cuda", device, gradients=backward)
    if not row["passed"]:
        return row
    arguments = runner.arguments_for(*one, device)
    others = {name: kernels[row["op"]] for name, kernels in libraries().items() if row["op"] in kernels}
    measured = cuda.measure(one.operator, arguments, backward, others)
    work = Work(one.operator, arguments, measured.details["bytes"], measured.details["flops"])
    return row | table.figures(measured, work, modelled=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("forward", "backward", "random"))
    parser.add_argument("--backward", action="store_true", help="forward and backward together")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--json", metavar="FILE", help="write the rows")
    parser.add_argument("--plot", metavar="PNG", help="a bar chart")
    args = parser.parse_args()
    cuda.refuse_interpreter()
    device, console = backend.device(), report.console(args.json)
    torch.cuda.set_device(device)
    backward = args.backward or args.kind == "backward"
    rows = [
        timed(one, backward, device) for one in cases(args.kind, args.seed) if one.operator.backward or not backward
    ]
    passed = [row for row in rows if row["passed"]]
    console.print(backend.describe())
    table.show_measured(console, passed)
    show_problems(console, rows)
    report.write_json(args.json, rows)
    if speedups := [row["speedup"] for row in passed]:
        console.print(
            f"Over the best peer: least {min(speedups):.2f}×, geometric mean {statistics.geometric_mean(speedups):.2f}×"
        )
        if args.plot:
            plot.save(passed, args.plot, backend.describe())
    return 0 if passed == rows else 1


if __name__ == "__main__":
    sys.exit(cli.plainly(main))
