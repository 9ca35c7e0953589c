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

from tilebook.emu import ops
from tilebook.emu.call import Call
from tilebook.emu.state import current
from tilebook.environment import versions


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


def _swap(name: str, ours: Callable[..., Any]) -> "_Swap | _MethodSwap":
    path, _, attribute = name.rpartition(".")
    owner = _OWNERS.get(path) or getattr(pypto, path)
    function = getattr(owner, attribute)
    return _Swap(name, function, ours) if inspect.isfunction(function) else _MethodSwap(owner, attribute, ours)


class _MethodSwap:
    """For a method that is written in C++, and so has no code to swap."""

    def __init__(self, owner: type, name: str, ours: Callable[..., Any]) -> None:
        self.owner, self.name, self.ours, self.theirs = owner, name, ours, vars(owner)[name]

    def apply(self) -> None:
        setattr(self.owner, self.name, lambda *args: (self.ours if current.run else self.theirs)(*args))

    def undo(self) -> None:
        setattr(self.owner, self.name, self.theirs)


class _Swap:
    def __init__(self, name: str, function: Any, ours: Callable[..., Any]) -> None:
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
_swaps: list[_Swap | _MethodSwap] = []
_running = 0


@contextlib.contextmanager
def emulating(run: Call) -> Iterator[None]:
    global _running
    with _lock:
        if not _swaps:
            versions.require_tried()
            _swaps.extend([_swap(name, ours) for name, ours in ops.redirected().items()])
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
