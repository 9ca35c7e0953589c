"""Keeps out of a captured graph the kernels whose scheduler reads a tensor's values.

The scheduler takes `lengths[i]` straight from memory. It waits for earlier launches first, except in a graph.
"""

import contextvars
import functools
import os
import weakref
from typing import Any

from tilebook.ascend import private
from tilebook.errors import UnsupportedError

VARIABLE = "TILEBOOK_LENGTHS_SET_BEFORE_REPLAY"

_launching: contextvars.ContextVar[private.Kernel | None] = contextvars.ContextVar("launching", default=None)
_scheduled_by: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # by the kernel's code


def launch(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], is_capturing: bool) -> None:
    """PyPTO's own call. Only a compile shows what a kernel reads, and an error raised in one would spoil PyPTO."""
    _watch_compiles()
    if is_capturing:
        _refuse_if_stale(kernel)
    token = _launching.set(kernel)
    try:
        private.call_unintercepted(kernel, args, kwargs)
    finally:
        _launching.reset(token)
    if is_capturing:
        _refuse_if_stale(kernel)


@functools.cache
def _watch_compiles() -> None:
    def note(name: str) -> None:
        if (kernel := _launching.get()) is not None:
            _scheduled_by.setdefault(private.source_function(kernel).__code__, set()).add(name)

    private.on_element_read(note)


def _refuse_if_stale(kernel: private.Kernel) -> None:
    code = private.source_function(kernel).__code__
    if code in _scheduled_by and os.environ.get(VARIABLE) != "1":
        names = " and ".join(f"`{name}`" for name in sorted(_scheduled_by[code]))
        raise UnsupportedError(
            f"{code.co_name} cannot be captured in a graph. The chip's scheduler reads {names} from memory, and in a "
            "graph it does not wait for earlier work, so a replay could use stale values. Call it outside the graph. "
            f"If nothing in the graph writes {names}, and you synchronize before each replay, set {VARIABLE}=1."
        )
