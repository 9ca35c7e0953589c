"""Which calls of a kernel make the chip compile it, and which argument is to blame when that goes on and on."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

# A model has few values of a float, such as an eps, but it may have many sizes and tilings.
MANY_FLOATS, MANY = 10, 32

_NUMBER_FIX = "pass a number that changes in a small tensor, and view it in the kernel."
_SIZE_FIX = "make that axis pypto.DYNAMIC, or pad it to one of a few sizes."


class RecompileWarning(UserWarning):
    """One argument of a kernel keeps causing compiles on the chip."""


class Part(NamedTuple):
    """One thing about a call's arguments that PyPTO's cache goes by."""

    name: str  # of the parameter
    axis: int | None  # for a tensor's size
    value: Hashable
    is_float: bool = False

    @property
    def label(self) -> str:
        return f"`{self.name}`" if self.axis is None else f"axis {self.axis} of `{self.name}`"


class Key(NamedTuple):
    """Calls with equal keys share one compiled kernel."""

    kernel: Hashable
    parts: tuple[Part, ...]


_counts: contextvars.ContextVar[tuple[list[Key], ...]] = contextvars.ContextVar("compiles", default=())


@contextlib.contextmanager
def counting() -> Iterator[list[Key]]:
    """Gives a list that grows by one for each compile that this thread causes in the block."""
    compiled: list[Key] = []
    token = _counts.set((*_counts.get(), compiled))
    try:
        yield compiled
    finally:
        _counts.reset(token)


class Cache:
    """A copy of PyPTO's, which never drops a kernel."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._keys: set[Key] = set()
        self._values: dict[tuple[Hashable, str], set[Hashable]] = collections.defaultdict(set)
        self._blamed: set[tuple[Hashable, str]] = set()

    def add(self, key: Key) -> tuple[str, str] | None:
        """Note a call. The first time that an argument has had too many values, gives a problem and its fix."""
        with self._lock:
            if key in self._keys:
                return None
            self._keys.add(key)
            for compiled in _counts.get():
                compiled.append(key)
            counts = {}
            for part in key.parts:
                values = self._values[key.kernel, part.label]
                if part.value not in values and (key.kernel, part.label) not in self._blamed:
                    values.add(part.value)
                    counts[part] = len(values)
            most = max((n for part, n in counts.items() if n >= (MANY_FLOATS if part.is_float else MANY)), default=0)
            if not most:
                return None
            culprits = [part for part, count in counts.items() if count >= most]
            self._blamed |= {(key.kernel, part.label) for part in culprits}
        problem = (
            f"new values of {' and '.join(part.label for part in culprits)} have made a chip compile this kernel "
            f"{most} times so far. Each compile takes seconds, and keeps 32 MiB of the chip's memory."
        )
        return problem, _NUMBER_FIX if culprits[0].axis is None else _SIZE_FIX


ON_HOST, ON_CHIP = Cache(), Cache()
