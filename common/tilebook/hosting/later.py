"""Gives the installed PyPTO the names and options of its later releases, for the length of a block."""

import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import pypto

from tilebook.emu import hooks
from tilebook.emu.faults import here
from tilebook.emu.ops.later import BUILTINS
from tilebook.emu.releases import CANN_9_1, LACKING, WHEEL
from tilebook.emu.state import current
from tilebook.emu.tile import OPERATIONS
from tilebook.environment import versions
from tilebook.errors import UnsupportedError
from tilebook.hosting import releases

_ENUMS = {
    "PrecisionType": enum.Enum("PrecisionType", "INTRINSIC HIGH_PRECISION"),
    "TopKAlgo": enum.Enum("TopKAlgo", "MERGE_SORT RADIX_SELECT"),
}
_TAKE_OPTIONS = ("options", "set_options", *(f"set_{kind}_options" for kind in ("pass", "host", "codegen", "debug")))
_MONITOR = "compile_monitor_enable"  # a switch that became a level
_ERRORS = {  # each with its base class
    "PyptoGeneralError": "PyptoError",
    "ParserError": "PyptoError",
    "RenderedParserError": "ParserError",
    **dict.fromkeys(("FeError", "PyptoRtError", "PassError", "VerifyError"), "PyptoGeneralError"),
}


def _error_module() -> types.ModuleType:
    """pypto.error, for scripts that name its classes. A fault that emu finds is none of them."""
    module, classes = types.ModuleType("pypto.error"), {"PyptoError": type("PyptoError", (Exception,), {})}
    for name, base in _ERRORS.items():
        classes[name] = type(name, (classes[base],), {})

    def find(name: str) -> type:
        if name not in classes:
            raise AttributeError(f"module 'pypto.error' has no attribute {name!r}")
        releases.note("pypto.error")
        return classes[name]

    vars(module)["__getattr__"] = find
    return module


MODULES = {"pypto.error": _error_module()} if "error" in LACKING else {}


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Each object, the attribute to set on it, and the value."""
    yield pypto, "__getattr__", _later_name
    for name in ("online_softmax", "online_softmax_update"):
        if f"experimental.{name}" in LACKING:
            yield pypto.experimental, name, OPERATIONS[f"experimental.{name}"]
    yield pypto.experimental, "set_operation_options", _without_later_options(pypto.experimental.set_operation_options)
    yield pypto.frontend, "jit", _without_later_options(pypto.frontend.jit)
    for name in _TAKE_OPTIONS:
        yield pypto, name, _without_later_options(getattr(pypto, name))
    yield hooks, "builtins", BUILTINS
    yield hooks, "note_later", releases.note
    yield hooks, "needs_later_release", releases.is_needed


def _later_name(name: str) -> Any:
    if name not in LACKING:
        raise AttributeError(f"module 'pypto' has no attribute {name!r}")
    if name in OPERATIONS:
        return functools.partial(_later_operation, name)
    releases.note(f"pypto.{name}", LACKING[name])
    return pypto.frontend.jit if name == "jit" else MODULES.get(f"pypto.{name}") or _ENUMS[name]


def _later_operation(name: str, *args: Any, **kwargs: Any) -> Any:
    if current.run is None:
        raise UnsupportedError(
            f"{here()}: pypto.{name} needs {LACKING[name]}, so the installed compiler cannot record it. It runs "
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
        level, wanted = options.get(_MONITOR), versions.require_tried().monitor_type
        if isinstance(level, int) and type(level) is not wanted:
            releases.note(f"{_MONITOR} as {type(level).__name__}", CANN_9_1 if wanted is bool else WHEEL)
            options = {**options, _MONITOR: wanted(level)}
        # A script may change its dict after the call, so one with nothing to drop is passed on as it is.
        return {name: value for name, value in options.items() if name not in later} if later else options

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{name: known(value) for name, value in known(kwargs).items()})

    call.installed = function  # type: ignore[attr-defined]
    return call
