"""The function that users call. It takes the dispatcher only when some part of PyTorch has to see the call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilebook.contract.operator import Arguments, Launch, Operator
from tilebook.environment.torch_private import in_autocast, without_autocast
from tilebook.errors import TilebookError
from tilebook.pytorch import autocast, library, schema
from tilebook.pytorch.binding import binder
from tilebook.pytorch.screening import refuse_gradients
from tilebook.pytorch.shortcut import needs_dispatcher
from tilebook.runtime.call import call


def make_function(operator: Operator, name: str, kernel_map: Mapping[str, Launch] | None = None) -> Callable[..., Any]:
    """Register torch.ops.tilebook.<name> and return a function for it, with the signature of the spec's `infer`."""
    varying = schema.varying_places(operator)
    plain_op, autograd = library.register(operator, name, kernel_map)
    bind = binder(operator, keyword_only=True)
    cast = autocast.RULES.get(operator.autocast)
    is_factory = library.is_factory(operator)
    device_at = operator.parameters.index("device") if is_factory and "device" in operator.parameters else None

    def op(*arguments: Any) -> Any:
        keeps = not kernel_map and autograd.wants_keeping(arguments)
        run = autograd.keeping_op if keeps and autograd.keeping_op else plain_op
        if is_dynamo_compiling() or kernel_map or not autograd.gradients:
            results = run(*arguments)
        else:
            with without_autocast():  # its casts are done
                is_plain = not needs_dispatcher(arguments, counting_autograd=False)
                results = (autograd.direct[keeps] if is_plain else run)(*arguments)
        if not keeps:
            return results
        return results[0] if autograd.count == 1 else results[: autograd.count]

    def dispatch(arguments: Arguments) -> Any:
        # torch.compile shows NumPy's numbers as arrays, and would hand them to the op as tensors.
        if is_dynamo_compiling() and any(isinstance(value, np.ndarray) for value in arguments):
            return torch.compiler.disable(dispatch)(arguments)
        if cast is not None and in_autocast():
            arguments = tuple(cast(arguments))
        if any(type(value).__name__ == "DTensor" for value in arguments):
            from tilebook.pytorch import distributed  # which takes most of a second to import

            return distributed.call(function, operator, arguments)
        if device_at is not None:
            arguments = _with_device(arguments, device_at)
        if is_dynamo_compiling():
            if operator.changes and torch.is_grad_enabled():
                refuse_gradients(operator, arguments)
            return op(*_as_tensors(arguments, varying))
        try:
            return op(*arguments)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, TilebookError):
                raise
            refusal = error
        operator.infer(**operator.named(arguments))  # if an argument is at fault, the spec says so more clearly
        raise refusal

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = bind(args, kwargs)
        if is_dynamo_compiling() or needs_dispatcher(arguments):
            return dispatch(arguments)
        return call(operator, arguments, None, kernel_map)

    # torch.compile counts recompilations for each code object, so operators must not share one.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__, function.__qualname__, function.__module__ = name, name, "tilebook.ops"
    function.__doc__ = operator.infer.__doc__ or inspect.getdoc(inspect.getmodule(operator.infer))
    vars(function).update(__signature__=operator.signature, operator=operator, op=plain_op)
    return function


def _as_tensors(arguments: Arguments, places: tuple[int, ...]) -> Arguments:
    """torch.compile keeps a float symbolic only in arithmetic with a tensor, and not in torch.tensor or torch.full."""
    values = list(arguments)
    for place in places:
        if isinstance(values[place], float):
            values[place] = torch.ones((), dtype=torch.float64, device="cpu") * values[place]
    return tuple(values)


def _with_device(arguments: Arguments, place: int) -> Arguments:
    """Name a factory's device. The default one is a function mode, which is switched off inside an op."""
    device = arguments[place]
    if device is None:
        if any(isinstance(value, Tensor) and value.device.type != "cpu" for value in arguments):
            return arguments
        device = torch.empty(0).device
    return (*arguments[:place], torch.device(device), *arguments[place + 1 :])
