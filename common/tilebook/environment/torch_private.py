"""The one module that touches PyTorch's private names. Each has no public twin, or one that costs microseconds."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

profiling = torch._C._autograd._profiler_enabled
in_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_functorch = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing

# What torch.cuda.current_device and current_stream call. A CPU build of PyTorch does not have them.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_gpu_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# (shape, stride, dtype) on the current GPU, past the dispatcher. The code that torch.compile writes allocates so too.
empty_on_current_gpu: Any = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None) or (
    lambda shape, stride, dtype: torch.empty_strided(shape, stride, dtype=dtype, device="cuda")
)


class EagerDispatchMode(TorchDispatchMode):
    """A mode for code that is never compiled. PyTorch's own spends seconds importing its compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_watched() -> bool:
    """Whether a mode, a transform, a tracer or autocast has to see each operator."""
    return bool(_dispatch_modes() or _function_mode() or _functorch() or _jit_tracing() or in_autocast())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Kernels and gradients choose their own precision: autocast would round the PyTorch matmuls inside them."""
    return torch._C._DisableAutocast() if in_autocast() else contextlib.nullcontext()


def call_through(op: Any, screen: Callable[..., Any]) -> None:
    """Send Python's calls of a torch.ops entry to screen(call, *args, **kwargs), before any argument is converted."""
    op._op = functools.update_wrapper(functools.partial(screen, op._op), op._op)
    if isinstance(op, torch._ops.OpOverloadPacket):  # TorchScript knows an op by that function
        torch.jit._builtins._register_builtin(op._op, op._qualified_op_name)


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    before, after = hooks._global_forward_pre_hooks, hooks._global_forward_hooks
    return bool(before or after or hooks._global_backward_pre_hooks or hooks._global_backward_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def layout_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks before and after `forward` that tensor parallelism gave the module, if it has those and no others."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    ours = [hook for hook in hooks if getattr(hook, "__module__", "") == "torch.distributed.tensor._api"]
    return ours if len(hooks) == len(ours) == 2 and not (module._backward_hooks or module._backward_pre_hooks) else []


def version_of(tensor: torch.Tensor) -> int | None:
    """Grows with each write in place. A tensor made in inference mode does not count them."""
    return None if tensor.is_inference() else tensor._version


def compile_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException
