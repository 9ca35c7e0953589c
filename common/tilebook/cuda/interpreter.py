"""Makes Triton's interpreter compute what a GPU computes, so that the kernels need no second version for it.

As shipped in Triton 3.6 it truncates to bf16 where a GPU rounds, mangles subnormals and fp8, multiplies the bit
patterns of bf16 matrices, rounds twice in an fma, and ignores the types that scalar parameters are annotated with.
All use of its private names is here.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

_TORCH_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


@functools.cache
def mend() -> None:
    builder = interpreter.interpreter_builder
    # It would do all integer arithmetic twice, for an overflow check that is off outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._convert_float = _convert_float
    interpreter._patch_lang_tensor = _with_scalar_index(interpreter._patch_lang_tensor)
    InterpreterBuilder.binary_op = _with_boolean_comparisons(InterpreterBuilder.binary_op)
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_fma = _fma
    InterpretedFunction.__call__ = _call_from_kernel
    GridExecutor.__call__ = _with_typed_scalars(GridExecutor.__call__)


def _convert_float(data: np.ndarray, source: tl.dtype, target: tl.dtype, rounding: Any = None) -> np.ndarray:
    """Round to nearest even; to fp8 it saturates, as the GPU's instruction does. Returns the bit patterns."""
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(_TORCH_DTYPES[source.name])
    dtype = _TORCH_DTYPES[target.name]
    if target.is_fp8():
        values = values.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _with_boolean_comparisons(apply: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """A comparison keeps its operands' type, so a scalar one spreads into a mask of integers, which 3.9 refuses."""

    def binary_op(*operands: Any) -> TensorHandle:
        result = apply(*operands)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    return binary_op


def _dot(builder: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: Any) -> TensorHandle:
    left, right = (_convert_float(m.data, m.dtype.scalar, tl.float32).view(np.float32) for m in (a, b))
    return TensorHandle(left @ right + total.data, total.dtype.scalar)


def _fma(builder: Any, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
    wide = np.longdouble if z.data.dtype == np.float64 else np.float64
    return TensorHandle((x.data.astype(wide) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _call_from_kernel(function: InterpretedFunction, *args: Any, **kwargs: Any) -> Any:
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
        return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)

    def run_grid(executor: GridExecutor, *args: Any, **kwargs: Any) -> None:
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
