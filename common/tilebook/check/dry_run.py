"""Learns what a launch would do by running it with its kernels switched off."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilebook.check.verify import Judge
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.operator import Arguments, Backward, Operator, as_tuple
from tilebook.runtime import backend_for, call


class ZeroedScratch(TorchFunctionMode):
    """With the kernels off nothing fills a launch's scratch tensors, which could hold old results or wild indices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if "empty" in getattr(func, "__name__", "") else result


def kernels_of(judge: Judge, mode: str, gradients: bool) -> set[Any]:
    """The PyPTO kernel functions that a check of these arguments launches: plain and fast, forward and backward."""
    return {kernel for kernel, *_ in _calls_of([catalog.plain(judge.operator), judge.operator], judge, mode, gradients)}


def compiles_of(judge: Judge, mode: str, gradients: bool) -> int | None:
    """How many kernels an Ascend chip compiles when `tilebook.ops` first gets these arguments."""
    return backend_for(mode).compiles(_calls_of([judge.operator], judge, mode, gradients))


def _calls_of(operators: Sequence[Operator], judge: Judge, mode: str, gradients: bool) -> list[Any]:
    arguments = judge.arguments
    with backend_for(mode).kernels_off() as calls, ZeroedScratch():
        for operator in dict.fromkeys(operators):
            backward = gradients_of(operator) if gradients and isinstance(operator.backward, Backward) else None
            try:
                outputs = as_tuple(call.call(operator, arguments, mode))
                if backward and backward.needed(arguments):
                    outputs = as_tuple(call.call(backward.keeping, arguments, mode)) if backward.keeping else outputs
                    call.call(backward, backward.after(arguments, outputs), mode)
            except Exception:  # the real launch shows it
                continue
    judge.restore()
    return calls


def do_the_same(one: Operator, other: Operator, arguments: Arguments, mode: str) -> bool:
    """Whether two launches make the same kernel calls and PyTorch calls, on the same memory. False if in doubt."""
    backend = backend_for(mode)
    try:
        if catalog.entry_function(one, backend.cuda) is catalog.entry_function(other, backend.cuda):
            return True
        if backend.cuda:  # it does not list a call's arguments, and a GPU is quick
            return False
        outputs = call.allocate(one, arguments)
        traces = []
        for operator in one, other:
            with backend.kernels_off() as calls, _Trace(calls) as trace:
                call.launch(operator, outputs, arguments, mode)
            traces.append(trace)
        return bool(traces[0].described() == traces[1].described())
    except Exception:  # the real launch shows it
        return False


class _Trace(ZeroedScratch):
    """The kernel calls, and each PyTorch call that makes or changes memory. Views count only where they are used."""

    def __init__(self, kernel_calls: list[Any]) -> None:
        super().__init__()
        self.kernel_calls, self.torch_calls = kernel_calls, list[Any]()
        self.made: list[Tensor] = []  # held, so that no address is used twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors([*args, *(kwargs or {}).values()])
        versions = [tensor._version for tensor in given]
        result = super().__torch_function__(func, types, args, kwargs)
        made = [tensor for tensor in _tensors([result]) if _address(tensor) not in map(_address, given)]
        if made or versions != [tensor._version for tensor in given]:
            self.torch_calls.append((len(self.kernel_calls), func, args, kwargs))
            self.made += made
        return result

    def described(self, value: Any = ...) -> Any:
        """In a form that compares. Memory that the launch made goes by its number, and any other by its address."""
        if value is ...:
            return self.described([self.kernel_calls, self.torch_calls])
        if isinstance(value, Tensor):
            made, address = list(map(_address, self.made)), _address(value)
            memory = f"made {made.index(address)}" if address in made else address
            return memory, value.storage_offset(), value.shape, value.stride(), value.dtype
        if isinstance(value, list | tuple | dict):
            return [self.described(each) for each in (value.items() if isinstance(value, dict) else value)]
        return type(value), value


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = [tensor for value in values if isinstance(value, list | tuple) for tensor in _tensors(value)]
    return [value for value in values if isinstance(value, Tensor)] + nested


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
