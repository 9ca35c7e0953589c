"""Sends calls of PyPTO's public functions to ours, in the threads that are running a kernel.

It swaps each function's code, not its name in the module, so that `from pypto import exp` and a table such as
{"relu": pypto.relu} are served too.
"""

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import pypto

from tilebook.ascend import private
from tilebook.emu import ops
from tilebook.emu.call import Call
from tilebook.emu.state import current


def _jump(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def _jump_from_closure(cell: Any = None) -> types.CodeType:
    def jump(*args: Any, _target: Any, **kwargs: Any) -> Any:
        return _target(*args, **kwargs) if _target else cell

    return jump.__code__


_JUMPS = (_jump.__code__, _jump_from_closure())  # a function only accepts code with as many free variables as its own
_LATER_NAMES = {  # what later releases call the parameters
    **dict.fromkeys(("add", "sub", "mul"), ("input_tensor",)),
    **{"pow": ("base",), "pad": ("x", "padding"), "fillpad": ("x",)},
}
_OWNERS = {"": pypto, "options": type(pypto.options())}


def _positional_names(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]


class _Swap:
    def __init__(self, name: str, ours: Callable[..., Any]) -> None:
        owner, _, attribute = name.rpartition(".")
        function = getattr(_OWNERS.get(owner) or getattr(pypto, owner), attribute)
        self.function = function = getattr(function, "installed", function)  # under a wrapper from `hosting.later`
        self.code, self.defaults = function.__code__, function.__kwdefaults__
        copy = types.FunctionType(self.code, function.__globals__, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = self.defaults
        theirs = ops.OUTSIDE_A_KERNEL.get(name, lambda same: same)(copy)
        # PyPTO calls a first operand input, self, a or first; ours are matched to them by position.
        names = _positional_names(ours)
        renamed = dict(zip(_LATER_NAMES.get(name, ()), names, strict=False))
        renamed.update(zip(_positional_names(function), names, strict=False))

        def target(*args: Any, **kwargs: Any) -> Any:
            if current.run is None:
                return theirs(*args, **kwargs)
            return ours(*args, **{renamed.get(key, key): value for key, value in kwargs.items()})

        self.jump_defaults = {**(self.defaults or {}), "_target": target}

    # In this order, another thread that calls between the two assignments still finds the defaults that it needs.
    def apply(self) -> None:
        self.function.__kwdefaults__ = self.jump_defaults
        self.function.__code__ = _JUMPS[len(self.code.co_freevars)]

    def undo(self) -> None:
        self.function.__code__ = self.code
        self.function.__kwdefaults__ = self.defaults


_lock = threading.Lock()
_swaps: list[_Swap] = []
_running = 0


@contextlib.contextmanager
def emulating(run: Call) -> Iterator[None]:
    global _running
    with _lock:
        if not _swaps:
            private.require_supported_version()
            _swaps.extend([_Swap(name, ours) for name, ours in ops.redirected().items()])
        if not _running:
            for swap in _swaps:
                swap.apply()
        _running += 1
    outer, current.run = current.run, run
    try:
        yield
    finally:
        current.run = outer
        with _lock:
            _running -= 1
            if not _running:
                for swap in _swaps:
                    swap.undo()
