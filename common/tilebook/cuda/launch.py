"""The host side of a launch: grid arithmetic, facts about the GPU, and a cheap way to start a compiled kernel."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilebook.cuda.toolchain import INTERPRETED, TensorDescriptor, private, tl, triton
from tilebook.environment.torch_private import current_gpu, current_gpu_stream, empty_on_current_gpu, is_watched

# For the functions that work out a Launch from shapes and strides, so that each layout is worked out once.
planned = functools.lru_cache(maxsize=1024)

_PLAIN = frozenset({type(None), float, int})


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 1 else 1


def index_type(elements: int) -> tl.dtype:
    """32-bit offsets are cheaper, but wrap past 2^31 elements."""
    return tl.int32 if elements < 2**31 else tl.int64


def laid_out_like(out: Tensor, x: Tensor) -> Tensor:
    """`x` itself if it has the strides of `out`, else a copy that has."""
    return x if x.stride() == out.stride() else torch.empty_like(out).copy_(x.detach())


def scratch(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """like.new_empty for use inside a launch, in less host time. The tracker sees only what takes the slower way."""
    if like.is_cuda and not is_watched():
        return empty_on_current_gpu((rows, columns), (columns or 1, 1), dtype)
    return like.new_empty(rows, columns, dtype=dtype)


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


class Launch:
    """A kernel with its grid and all the arguments that follow from shapes: Launch(kernel, 8, n=n, BLOCK=1024)(out, x).

    kernel[grid](...) works out on every launch which compiled variant fits the arguments, which takes most of its
    host time. Here only the tensors change, so their dtypes and alignments are enough to find it again. A number
    may be passed with them if its parameter has a type and, for an integer, is listed in do_not_specialize.
    """

    through_triton = False  # set while something has to see every launch there

    def __init__(self, kernel: Any, programs: int, **fixed: Any) -> None:
        self.kernel, self.programs, self.fixed = kernel, programs, fixed
        self._starts: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> None:
        if INTERPRETED.value or self.through_triton:
            self.kernel[(self.programs,)](*arguments, **self.fixed)
            return
        device = current_gpu()
        facts: list[Any] = [device]
        values = []
        for value in arguments:
            kind = type(value)
            if kind in _PLAIN:  # first, since isinstance is slow to say no
                facts.append(kind)
            elif isinstance(value, Tensor):
                facts.append(value.dtype)
                value = value.data_ptr()
                facts.append(value & 15)
            else:
                facts.append((value.base.dtype, *value.block_shape) if kind is TensorDescriptor else kind)
            values.append(value)
        key = tuple(facts)
        if known := self._starts.get(key):
            start, before, after = known
            start(self.programs, 1, 1, current_gpu_stream(device), *before, *values, *after)
        else:
            compiled = self.kernel[(self.programs,)](*arguments, **self.fixed)
            self._starts[key] = private.restart(self.kernel, compiled, self.fixed, len(arguments))
