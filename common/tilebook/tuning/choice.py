"""Picks the tiling for a call: one that the tuner forces, else a stored one, else the sample's rule."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch

from tilebook.ascend import chip
from tilebook.core import call
from tilebook.core.dtypes import dtype_name
from tilebook.errors import SetupError
from tilebook.tuning import store
from tilebook.tuning.space import Space, T

Problem = tuple[Any, ...]  # a rule's arguments: the dynamic size first, then static sizes, options and the dtype

# A program with fixed shapes gets tilings fitted to them. One whose sizes keep changing would compile for ever, so
# after this many it gets a Space's shared tilings, of which there are six: eight compiled kernels at most.
FITTED_TILINGS = 2


class TilingWarning(UserWarning):
    """A stored tiling was passed over."""


class Request(NamedTuple):
    tunable: "Tunable[Any]"
    problem: Problem
    tiling: Any
    origin: str  # "rule", "modelled", "measured" or "forced"

    @property
    def space(self) -> Space[Any]:
        return self.tunable.space(*self.problem)


_fitted: dict[tuple[Any, ...], list[Any]] = {}
_forced: contextvars.ContextVar[Mapping["Tunable[Any]", Any] | None] = contextvars.ContextVar("forced", default=None)
_observed: contextvars.ContextVar[list[Request] | None] = contextvars.ContextVar("observed", default=None)


class Tunable(Generic[T]):
    """A sample's tilings. Calling it gives the one to use."""

    def __init__(self, declare: Callable[..., Space[T]]) -> None:
        self.name = declare.__name__
        self.space = functools.lru_cache(maxsize=1024)(declare)
        self.source = _fingerprint(Path(inspect.getfile(declare)).read_text(encoding="utf-8"))

    def __call__(self, *problem: Any) -> T:
        forced = (_forced.get() or {}).get(self)
        tiling, origin = (forced, "forced") if forced else self._stored(problem) or (self._by_rule(problem), "rule")
        if (requests := _observed.get()) is not None:
            requests.append(Request(self, problem, tiling, origin))
        return tiling

    def _by_rule(self, problem: Problem) -> T:
        space, fitted = self.space(*problem), _fitted.setdefault((self, *problem[1:]), [])
        if space.rule not in fitted and len(fitted) < FITTED_TILINGS:
            fitted.append(space.rule)
        return space.rule if space.shared is None or space.rule in fitted else space.shared

    def key(self, operator: str, problem: Problem) -> dict[str, str]:
        """The dynamic size is rounded up to a power of two, so that nearby sizes share one compiled kernel."""
        size, *rest = problem
        bucket = [1 << max(size - 1, 0).bit_length(), *(v for v in rest if not isinstance(v, torch.dtype))]
        return {
            "operator": operator,
            "rule": self.name,
            "dtype": ",".join(dtype_name(v) for v in rest if isinstance(v, torch.dtype)),
            "bucket": "x".join(map(str, bucket)),
        }

    def _stored(self, problem: Problem) -> tuple[T, str] | None:
        operator, entries = call.running.get(), _entries()
        if operator is None or not entries:
            return None
        key = self.key(operator.name, problem)
        found = [e for e in entries if key.items() <= e.items() and e["chip"] == chip_name(e["basis"])]
        space = self.space(*problem)
        rule: Any = space.rule
        for entry in sorted(found, key=lambda e: (e["source"] != self.source, store.BASES.index(e["basis"]))):
            values = entry["tiling"]
            if entry["source"] != self.source:
                why = "is stale: the kernel's source has changed since"
            elif not _same_fields(values, rule) or not space.fits(dataclasses.replace(rule, **values)):
                why = f"is not one that the kernel takes, such as {dataclasses.asdict(rule)}"
            else:
                return dataclasses.replace(rule, **values), entry["basis"]
            where = f"{operator.name} {key['bucket']} {key['dtype']} in {store.path()}"
            warnings.warn(f"The tiling for {where} {why}. Run `tilebook tune` again.", TilingWarning, stacklevel=3)
        return None


def tunable(declare: Callable[..., Space[T]]) -> Tunable[T]:
    """Mark a function that gives a problem's Space. Its arguments: the dynamic size, then static ones and the dtype."""
    return Tunable(declare)


def forget_sizes() -> None:
    """Treat the next sizes as the first, so that one case's tiling never depends on the cases before it."""
    _fitted.clear()


def chip_name(basis: str) -> str | None:
    """The chip that a new entry is filed under, and that a stored one must have been made for."""
    if basis == "modelled":
        return chip.NAME
    if not (hasattr(torch, "npu") and torch.npu.is_initialized()):
        return None
    from tilebook.ascend import npu

    return npu.chip_name()


@contextlib.contextmanager
def forced(tilings: Mapping[Tunable[Any], Any]) -> Iterator[None]:
    token = _forced.set(tilings)
    try:
        yield
    finally:
        _forced.reset(token)


@contextlib.contextmanager
def observed() -> Iterator[list[Request]]:
    """Collects the tilings that launches inside the block ask for."""
    requests: list[Request] = []
    token = _observed.set(requests)
    try:
        yield requests
    finally:
        _observed.reset(token)


def _same_fields(values: dict[str, Any], rule: Any) -> bool:
    def plausible(value: Any, usual: Any) -> bool:
        return type(value) is type(usual) and (type(value) is not int or value >= min(usual, 1))

    return set(values) == set(vars(rule)) and all(plausible(v, getattr(rule, name)) for name, v in values.items())


def _fingerprint(source: str) -> str:
    """Comments, blank lines and line endings do not count, so that editing them keeps tuned tilings."""
    lines = (re.sub(r"(^|\s)#.*", "", line).rstrip() for line in source.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]


def _entries() -> list[store.Entry]:
    path = store.path()
    try:
        status = path.stat()
    except OSError:
        return []
    return _read(path, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1)
def _read(*_version: object) -> list[store.Entry]:
    """A file that cannot be used costs speed, not results, so a call goes on with a warning."""
    try:
        return store.read()
    except SetupError as error:
        warnings.warn(f"{error} Until then, tilings come from the rules.", TilingWarning, stacklevel=2)
        return []
