"""The one module that touches Triton's private names: to start a compiled kernel cheaply, and to mend its interpreter.

Other modules take it from `toolchain`. On a GPU, a release of Triton that is not in TRIED uses none of it.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from tilebook.environment.imports import release

TRIED = {(3, 6)}  # on a GPU. A launcher that took its arguments in another order could write anywhere.

_TORCH_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def restart(kernel: Any, compiled: Any, fixed: dict[str, Any], given: int) -> tuple[Any, ...] | None:
    """How to start again what `kernel[grid](*arguments, **fixed)` has returned, or None if only Triton knows.

    With the result (start, before, after), call start(*grid, stream, *before, *arguments, *after). There are `given`
    arguments, and an address may stand for a tensor.
    """
    if release(triton.__version__) not in TRIED:
        return None
    launcher = compiled.run
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return None
    flags = launcher.launch_cooperative_grid, launcher.launch_pdl
    no_scratch, no_hooks = (None, None), (None, None, None)
    before = compiled.function, *flags, *no_scratch, compiled.packed_metadata, *no_hooks
    return launcher.launch, before, [fixed[name] for name in kernel.arg_names[given:]]


@contextlib.contextmanager
def launches_replaced(replacement: Callable[..., None]) -> Iterator[None]:
    """In this block `kernel[grid](...)` calls replacement(kernel, ...), for the whole process."""
    with mock.patch.object(type(triton.jit(release)), "run", replacement):
        yield


@functools.cache
def mend_interpreter() -> None:
    """Make it compute what a GPU computes, so that the kernels need no second version for it.

    As shipped in Triton 3.6 it truncates to bf16 where a GPU rounds, mangles subnormals and fp8, multiplies the bit
    patterns of bf16 matrices, rounds twice in an fma, and ignores the types that scalar parameters are annotated with.
    """
    builder = interpreter.interpreter_builder
    # It would do all integer arithmetic twice, for an overflow check that is off outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._convert_float = _convert_float
    interpreter._patch_lang_tensor = _with_scalar_index(interpreter._patch_lang_tensor)
    interpreter.InterpreterBuilder.binary_op = _with_boolean_comparisons(interpreter.InterpreterBuilder.binary_op)
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpreterBuilder.create_fma = _fma
    interpreter.InterpretedFunction.__call__ = _call_from_kernel
    interpreter.GridExecutor.__call__ = _with_typed_scalars(interpreter.GridExecutor.__call__)


def _convert_float(data: np.ndarray, source: tl.dtype, target: tl.dtype, rounding: Any = None) -> np.ndarray:
    """Round to nearest even; to fp8 it saturates, as the GPU's instruction does. Returns the bit patterns."""
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(_TORCH_DTYPES[source.name])
    dtype = _TORCH_DTYPES[target.name]
    if target.is_fp8():
        values = values.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _with_boolean_comparisons(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A comparison keeps its operands' type, so a scalar one spreads into a mask of integers, which 3.9 refuses."""

    def binary_op(*operands: Any) -> Any:
        result = apply(*operands)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    return binary_op


def _dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    left, right = (_convert_float(m.data, m.dtype.scalar, tl.float32).view(np.float32) for m in (a, b))
    return interpreter.TensorHandle(left @ right + total.data, total.dtype.scalar)


def _fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    wide = np.longdouble if z.data.dtype == np.float64 else np.float64
    return interpreter.TensorHandle((x.data.astype(wide) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _call_from_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The original patches all of triton.language again on every call, which is most of a small kernel's time."""
    return function.rewrite()(*args, **kwargs)


def _with_scalar_index(patch: Callable[..., None]) -> Callable[..., None]:
    """Loop bounds are arrays of one element, which NumPy 2.4 no longer turns into an int."""

    def patch_tensor(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch_tensor


def _with_typed_scalars(run: Callable[..., None]) -> Callable[..., None]:
    def typed(value: Any, annotation: Any) -> Any:
        dtype = getattr(tl, str(annotation).rpartition(".")[2], None)  # the interpreter keeps annotations as text
        if not isinstance(dtype, tl.dtype):
            return value
        return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)

    def run_grid(executor: Any, *args: Any, **kwargs: Any) -> None:
        annotations = [executor.fn.__annotations__.get(name) for name in executor.arg_names]
        # Kernels lean on IEEE overflow and NaN, which NumPy warns of. Triton's own functions look in tl.core.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            scope = interpreter._patch_lang(tl.standard.sum.fn)
            try:
                run(executor, *map(typed, args, annotations), **kwargs)
            finally:
                scope.restore()

    return run_grid
