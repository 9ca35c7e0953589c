"""The host side of a launch: grid arithmetic, facts about the GPU, and a cheap way to start a compiled kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilebook.cuda.toolchain import INTERPRETED, TensorDescriptor, tl, triton

_CACHED_LAUNCHES = 4096


# Triton has these two as well, but its versions cost microseconds a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 1 else 1


def index_type(elements: int) -> tl.dtype:
    """32-bit offsets are cheaper, but wrap past 2^31 elements."""
    return tl.int32 if elements < 2**31 else tl.int64


def laid_out_like(out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`x` itself if it has the strides of `out`, else a copy that has."""
    return x if x.stride() == out.stride() else torch.empty_like(out).copy_(x.detach())


class Gpu(NamedTuple):
    multiprocessors: int
    capability: tuple[int, int]
    shared_memory: int  # bytes that one program may use


@functools.cache
def gpu(device: torch.device) -> Gpu:
    """The interpreter takes an H100's figures, so that it runs the paths that an H100 runs."""
    if device.type != "cuda":
        return Gpu(132, (9, 0), 232_448)
    found = torch.cuda.get_device_properties(device)
    shared = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Gpu(found.multi_processor_count, (found.major, found.minor), shared)


class direct:
    """Decorates a @triton.jit kernel so that a repeated launch goes straight to the compiled code.

    Triton works out on every launch which compiled variant fits the arguments. Here that is remembered by all that it
    can depend on: each tensor's dtype and alignment, and every other argument but floats. Launch as ever, with the
    runtime arguments by position and the constexprs by name: kernel[grid](x, n, BLOCK=1024).
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return self.function[grid] if INTERPRETED.value else functools.partial(self._launch, (*grid, 1, 1))

    def _launch(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        facts, values = [device, *constants, *constants.values()], []
        for value in args:
            kind = type(value)
            if kind is int or kind is tuple or value is None:
                facts.append(value)
            elif kind is float:
                facts.append(float)
            elif kind is TensorDescriptor:
                facts.append((value.base.dtype, *value.block_shape))
            else:
                facts.append(value.dtype)
                value = value.data_ptr()
                facts.append(value & 15)
            values.append(value)
        key = tuple(facts)
        if known := self._compiled.get(key):
            compiled, constexprs = known
            compiled[grid](*values, *constexprs, stream=driver.get_current_stream(device))
            return
        compiled = self.function[grid[:3]](*args, **constants)
        if len(self._compiled) >= _CACHED_LAUNCHES:
            self._compiled.clear()
        self._compiled[key] = compiled, [constants[name] for name in self.function.arg_names[len(args) :]]
