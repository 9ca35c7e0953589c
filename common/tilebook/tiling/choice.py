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
from typing import Any, Generic, NamedTuple, overload

import torch

from tilebook.contract import shipped
from tilebook.contract.dtypes import dtype_name
from tilebook.tiling import chip, store
from tilebook.tiling.chip import Chip
from tilebook.tiling.space import Space, T

Problem = tuple[Any, ...]  # a rule's arguments: the dynamic sizes first, then static sizes, options and the dtype

# A stored value this many times beyond all that a Space offers is a slip, and would stall the compiler or the call.
_FAR = 16


class Request(NamedTuple):
    tunable: "Tunable[Any]"
    problem: Problem
    tiling: Any
    origin: str  # "rule", "modelled", "measured" or "forced"
    chip: Chip = Chip()

    @property
    def space(self) -> Space[Any]:
        with chip.using(self.chip):
            return self.tunable.space(*self.problem)


# Each gives the tiling for a problem, or None to leave the choice as it is.
Force = Callable[["Tunable[Any]", Problem], Any]

_operator: contextvars.ContextVar[str | None] = contextvars.ContextVar("operator", default=None)
_forced: contextvars.ContextVar[Force | None] = contextvars.ContextVar("forced", default=None)
_observed: contextvars.ContextVar[list[Request] | None] = contextvars.ContextVar("observed", default=None)


class Tunable(Generic[T]):
    """A sample's tilings. Calling it gives the one to use, which no earlier call has any bearing on."""

    def __init__(self, declare: Callable[..., Space[T]], dynamic: int) -> None:
        self.name, self.dynamic, self.file = declare.__name__, dynamic, Path(inspect.getfile(declare))
        self._space = functools.lru_cache(maxsize=1024)(lambda _chip, problem: declare(*problem))
        self.source = _fingerprint(declare)
        # A new release edits our samples, which is no reason for users to lose what they have tuned.
        self._outlives_edits = shipped.holds(self.file)
        store.in_use()  # now, while the sample is loaded

    def space(self, *problem: Any) -> Space[T]:
        return self._space(chip.current(), problem)

    def by_rule(self, *problem: Any) -> T:
        space = self.space(*problem)
        return space.shared or space.rule

    def __call__(self, *problem: Any) -> T:
        forced = (force := _forced.get()) and force(self, problem)
        tiling, origin = (forced, "forced") if forced else self.stored(problem) or (self.by_rule(*problem), "rule")
        if (requests := _observed.get()) is not None:
            requests.append(Request(self, problem, tiling, origin, chip.current()))
        return tiling

    def key(self, operator: str, problem: Problem) -> dict[str, str]:
        """Dynamic sizes are rounded up to a power of two, so that nearby sizes share one compiled kernel."""
        sizes, rest = problem[: self.dynamic], problem[self.dynamic :]
        bucket = [1 << max(size - 1, 0).bit_length() for size in sizes]
        return {
            "operator": operator,
            "rule": self.name,
            "dtype": ",".join(dtype_name(v) for v in rest if isinstance(v, torch.dtype)),
            "bucket": "x".join(map(str, [*bucket, *(v for v in rest if not isinstance(v, torch.dtype))])),
        }

    def from_entry(self, entry: store.Entry, space: Space[T]) -> T | None:
        """The entry's tiling, if the kernel takes it."""
        rule: Any = space.rule
        values = entry["tiling"]
        if set(values) != set(vars(rule)) or not all(_plausible(name, values[name], space) for name in values):
            return None
        tiling = dataclasses.replace(rule, **values)
        return tiling if space.fits(tiling) else None

    def _rank(self, entry: store.Entry) -> tuple[bool, int, bool]:
        is_old = entry["source"] != self.source
        return is_old and not self._outlives_edits, store.BASES.index(entry["basis"]), is_old

    def stored(self, problem: Problem) -> tuple[T, str] | None:
        operator, entries = _operator.get(), store.in_use()
        if operator is None or not entries:
            return None
        key, space = self.key(operator, problem), self.space(*problem)
        found = [e for e in entries.get(tuple(key.values()), ()) if e["chip"] == chip.current().filed_as(e["basis"])]
        for entry in sorted(found, key=self._rank):
            if entry["source"] != self.source and not self._outlives_edits:
                why = "is stale: the kernel's source has changed since"
            elif tiling := self.from_entry(entry, space):
                return tiling, entry["basis"]
            else:
                why = f"is not one that the kernel takes, such as {vars(space.rule)}"
            where = f"{operator} {key['bucket']} {key['dtype']} in {store.path()}"
            warnings.warn(f"The tiling for {where} {why}. Run `tilebook tune` again.", store.TilingWarning, 3)
        return None


@overload
def tunable(declare: Callable[..., Space[T]], /) -> Tunable[T]: ...
@overload
def tunable(*, dynamic: int) -> Callable[[Callable[..., Space[T]]], Tunable[T]]: ...
def tunable(declare: Any = None, *, dynamic: int = 1) -> Any:
    """Mark a function that gives a problem's Space. It takes the `dynamic` sizes, then static ones and the dtype."""
    return Tunable(declare, dynamic) if declare else functools.partial(Tunable, dynamic=dynamic)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def launching(operator: str) -> contextlib.AbstractContextManager[str]:
    """Names the operator whose stored tilings serve the block."""
    return _setting(_operator, operator)


def forced(tilings: Mapping[Tunable[Any], Any] | Force) -> contextlib.AbstractContextManager[Force]:
    return _setting(_forced, tilings if callable(tilings) else lambda tunable, _: tilings.get(tunable))


def observed() -> contextlib.AbstractContextManager[list[Request]]:
    """Collects the tilings that launches inside the block ask for."""
    return _setting(_observed, [])


def _plausible(field: str, value: Any, space: Space[Any]) -> bool:
    offered = [getattr(tiling, field) for tiling in (space.rule, *space.others)] + [*space.vary.get(field, ())]
    if type(value) is not type(offered[0]):
        return False
    return type(value) is not int or min(offered) / _FAR <= value <= max(*offered, 1) * _FAR


def _fingerprint(declare: Callable[..., Any]) -> str:
    """Of the function's file, or notebook cell. Comments, blank lines and line endings do not count."""
    try:
        source = "".join(inspect.findsource(declare)[0])
    except OSError:  # typed at Python's prompt
        source = repr([declare.__code__.co_code, *(c for c in declare.__code__.co_consts if not inspect.iscode(c))])
    lines = (re.sub(r"(^|\s)#.*", "", line).rstrip() for line in source.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]
