"""Gives the installed PyPTO the names and options of its later releases, for the length of a block."""

import builtins
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import pypto

from tilebook.emu import hooks
from tilebook.emu.faults import here
from tilebook.emu.releases import NAMES
from tilebook.emu.scalar import Scalar, combine
from tilebook.emu.state import current
from tilebook.emu.tile import OPERATIONS
from tilebook.errors import UnsupportedError
from tilebook.hosting import later_operations, releases  # noqa: F401 (importing them registers them)

_ENUMS = {
    "PrecisionType": enum.Enum("PrecisionType", "INTRINSIC HIGH_PRECISION"),
    "TopKAlgo": enum.Enum("TopKAlgo", "MERGE_SORT RADIX_SELECT"),
}
_TAKE_OPTIONS = ("options", "set_options", "set_pass_options", "set_codegen_options", "set_debug_options")


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Each object, the attribute to set on it, and the value."""
    yield pypto, "__getattr__", _later_name
    for name in ("online_softmax", "online_softmax_update"):
        yield pypto.experimental, name, OPERATIONS[f"experimental.{name}"]
    yield pypto.frontend, "jit", _without_later_options(pypto.frontend.jit)
    for name in _TAKE_OPTIONS:
        yield pypto, name, _without_later_options(getattr(pypto, name))
    yield hooks, "builtins", {name: functools.partial(_on_scalars, name) for name in ("min", "max")}
    yield hooks, "note_later", releases.note
    yield hooks, "needs_later_release", releases.is_needed


def _on_scalars(name: str, *args: Any, **kwargs: Any) -> Any:
    """In a kernel's own body, later releases take min and max of two symbolic scalars."""
    builtin = getattr(builtins, name)
    if len(args) != 2 or kwargs or not any(isinstance(arg, Scalar) and arg.strict for arg in args):
        return builtin(*args, **kwargs)
    releases.note(f"Python's {name} on symbolic scalars")
    return combine(builtin, *args)


def _later_name(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module 'pypto' has no attribute {name!r}")
    if name in OPERATIONS:
        return functools.partial(_later_operation, name)
    releases.note(f"pypto.{name}", NAMES[name])
    return pypto.frontend.jit if name == "jit" else _ENUMS[name]


def _later_operation(name: str, *args: Any, **kwargs: Any) -> Any:
    if current.run is None:
        raise UnsupportedError(
            f"{here()}: pypto.{name} needs {NAMES[name]}, so the installed compiler cannot record it. It runs "
            "in a kernel with `--run_mode emu`."
        )
    return OPERATIONS[name](*args, **kwargs)


def _without_later_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """They steer the compiler and change no value, so they are noted and dropped."""

    def known(options: Any) -> Any:
        if not isinstance(options, dict):
            return options
        for name in (later := [name for name in options if name in releases.OPTIONS]):
            releases.note(f"the option {name}", releases.OPTIONS[name])
        # A script may change its dict after the call, so one with nothing to drop is passed on as it is.
        return {name: value for name, value in options.items() if name not in later} if later else options

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{name: known(value) for name, value in known(kwargs).items()})

    call.installed = function  # type: ignore[attr-defined]
    return call
