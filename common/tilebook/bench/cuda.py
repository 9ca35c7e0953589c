"""Times an operator on the GPU beside eager PyTorch and torch.compile, and against limits measured on the same GPU."""

import contextlib
import functools
import random
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilebook.bench.measurement import Measurement
from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.cuda.toolchain import INTERPRETED
from tilebook.environment.torch_private import compile_error
from tilebook.errors import SetupError
from tilebook.pytorch import registry
from tilebook.runtime import call

Function = Callable[..., Any]
Run = Callable[[], object]

ROUNDS, CALLS = 8, 15
FLUSH_BYTES, FLUSH_US = 2**28, 50  # clearing this much empties the cache, and takes at least this long
LIMIT_BYTES = 2**30  # far beyond the cache, and long enough to hide the launch
MATMUL_SIZE = 8192


def refuse_interpreter() -> None:
    if INTERPRETED:
        raise SetupError("Triton's interpreter says nothing about speed. Unset TRITON_INTERPRET, and use a GPU.")


def measure(
    operator: Operator, arguments: Arguments, backward: bool = False, others: Mapping[str, Function] | None = None
) -> Measurement:
    """With `backward`, a forward and a backward pass together. `others` are further peers, called as `eager` is."""
    refuse_interpreter()
    outputs = as_tuple(call.call(operator, arguments))
    device, dtype = (place := operator.place(outputs, arguments)).device, place.dtype
    traffic, written = operator.bytes_moved(arguments, outputs), sum(output.nbytes for output in outputs)
    flops = operator.flops(**operator.named(arguments))
    upstream = [torch.randn_like(output) for output in outputs if output.is_floating_point()] if backward else None
    if backward:  # it reads the inputs again and the outputs' gradients, and writes the inputs' gradients
        traffic, flops = 3 * traffic - written, 3 * flops
    del outputs, place
    torch.cuda.empty_cache()  # what the check left behind: each case then starts from fresh memory

    with torch.cuda.device(device):
        runs = _contenders(operator, arguments, upstream, others or {})
        times = median_times(runs)
        limits = time_at_limits(traffic, written, flops, dtype, device)
        details = {
            "bytes": traffic,
            "flops": flops,
            "gbps": traffic / times["ours"] / 1e3,
            "tflops": flops / times["ours"] / 1e6,
            "host_us": host_time(runs["ours"], calls=10),
            "copy_gbps": copy_rate(device) / 1e3,
            "fill_gbps": fill_rate(device) / 1e3,
            # A short kernel also pays for its launch and ramp, which the rate of a long copy leaves out.
            "equal_copy_us": copy_time(traffic // 2, device),
        }
    limit = max(limits, key=limits.__getitem__)
    return Measurement(times.pop("ours"), times, limit, limits[limit], details)


def _contenders(
    operator: Operator, arguments: Arguments, upstream: list[Tensor] | None, others: Mapping[str, Function]
) -> dict[str, Run]:
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    named = operator.named(arguments)
    if upstream is None:
        runs: dict[str, Run] = {"ours": lambda: call.call(operator, arguments)}
    else:
        runs = {"ours": both_ways(registry.function(operator), named, upstream)}
    eager = operator.eager
    peers = {"eager": eager, "compile": torch.compile(lambda **named: eager(**named), dynamic=False), **others}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice to turn TF32 on, for one
        for name, peer in peers.items():
            run = functools.partial(peer, **named) if upstream is None else both_ways(peer, named, upstream)
            # A peer that has no kernel for the case, or cannot compile it, is left out of the row.
            with contextlib.suppress(NotImplementedError, compile_error()):
                run()
                runs[name] = run
    return runs


def both_ways(function: Function, named: dict[str, Any], upstream: list[Tensor]) -> Run:
    """A forward and a backward pass. It takes copies, since a peer may write its gradients over what it is given."""
    leaves = {
        name: value.detach().clone().requires_grad_()
        for name, value in named.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    named, upstream = named | leaves, [grad.clone() for grad in upstream]

    def run() -> object:
        outputs = [output for output in as_tuple(function(**named)) if output.is_floating_point()]
        return torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True)

    return run


def median_times(runs: dict[str, Run]) -> dict[str, float]:
    """µs on the GPU from a cold cache: the method of triton.testing.do_bench, with two changes for a fair race.

    The runs take turns in a shuffled order, since a GPU at its power limit is slowed by what ran before. And the cache
    is flushed often enough for the host to stay ahead, or a call would be charged for the GPU's waiting.
    """
    cache = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    flushes = 1 + int(2 * max(host_time(run, calls=3) for run in runs.values()) / FLUSH_US)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in runs}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name, run in order.sample(list(runs.items()), len(runs)):
            for _ in range(CALLS):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                for _ in range(flushes):
                    cache.zero_()
                start.record()
                run()
                end.record()
                events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()}


def host_time(run: Run, calls: int = 50) -> float:
    """µs that a call keeps the host busy. The batches are too short to fill the launch queue and wait for the GPU."""
    batches = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        batches.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(batches)


def time_at_limits(
    traffic: int, written: int, flops: int, dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    """The µs that this work would take at each limit that applies to it. The longest is the one that bounds it."""
    if written > 0.99 * traffic:
        return {"fill": traffic / fill_rate(device)}
    limits = {"copy": traffic / copy_rate(device)}
    if flops > 10 * traffic:  # only matrix products do so much with each byte
        limits["matmul"] = flops / matmul_rate(device, dtype)
    return limits


def copy_time(size: int, device: torch.device) -> float:
    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)
    return median_times({"copy": lambda: target.copy_(source)})["copy"]


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a µs."""
    return 2 * LIMIT_BYTES / copy_time(LIMIT_BYTES, device)


@functools.cache
def fill_rate(device: torch.device) -> float:
    """Bytes written in a µs. PyTorch's fill is not equally fast in all dtypes, so take its best."""
    target = torch.empty(LIMIT_BYTES, dtype=torch.uint8, device=device)
    views = {str(dtype): target.view(dtype) for dtype in (torch.int16, torch.int32, torch.int64)}
    times = median_times({name: functools.partial(view.fill_, 1) for name, view in views.items()})
    return LIMIT_BYTES / min(times.values())


@functools.cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Flops in a µs, on random numbers: zeros draw less power and run faster."""
    a, b = torch.randn(2, MATMUL_SIZE, MATMUL_SIZE, device=device, dtype=dtype)
    return 2 * MATMUL_SIZE**3 / median_times({"matmul": lambda: a @ b.T})["matmul"]
