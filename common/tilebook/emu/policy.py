"""Whether a warning is shown, silenced or made a fault."""

import contextlib
import contextvars
import enum
import linecache
import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tilebook.emu import syntax
from tilebook.emu.faults import KernelWarning, Site, fault
from tilebook.errors import SetupError

WARNING_KINDS = (
    *("unwritten", "bounds", "padding", "overlap", "rebound", "view-write", "python-state", "argument", "aliasing"),
    *("cache-key", "loop-order", "shadowed", "stale-move", "inplace-reshape", "dynamic-operand", "reciprocal"),
    *("bf16-compare", "int-compare", "sum-dtype", "reduce-rank", "where-scalar", "lrelu-slope", "scalar-range"),
    *("pad-value", "cast-pair", "arange-step", "matmul-axis", "combine-axis", "release", "race", "parser", "recompile"),
    *("unroll", "temporaries", "scheduler"),
)
_COMMENT = re.compile(r"#\s*tilebook:\s*ignore\b(?:\[([^\]]*)\])?")


class Audience(enum.Enum):
    """Who a kernel is run for."""

    CHECK = enum.auto()  # `tilebook check`, and the other commands that take a sample
    SCRIPT = enum.auto()  # `tilebook run`
    PROGRAM = enum.auto()  # a caller of `tilebook.ops` or host_kernels


class _Policy(NamedTuple):
    ignore: Collection[str] = ()
    strict: bool = False


_policies = [_Policy()]  # not Python's warning filters, which pytest resets around each test
_shown: dict[str, dict[Any, Any]] = {}  # for each file, Python's record of the warnings that it has shown
fatal_kinds: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("fatal_warnings", default=())


@contextlib.contextmanager
def applied(ignore: Collection[str], strict: bool) -> Iterator[None]:
    ignore = [ignore] if isinstance(ignore, str) else ignore
    for kind in ignore:
        if kind not in WARNING_KINDS:
            raise SetupError(f"no warning has the kind {kind!r}. The kinds are {', '.join(sorted(WARNING_KINDS))}.")
    _policies.append(policy := _Policy(ignore, strict))
    try:
        yield
    finally:
        _policies.remove(policy)


def emit_warning(kind: str, problem: str, fix: str, site: Site, fatal: bool = False) -> None:
    policy = _policies[-1]
    if kind in policy.ignore or is_silenced_in_source(kind, site):
        return
    if fatal or policy.strict or kind in fatal_kinds.get():
        raise fault(kind, problem, f"{fix} To accept it, end the line with `# tilebook: ignore[{kind}]`.", site)
    warning = KernelWarning(f"{site}: {problem} [{kind}]\nFix: {fix}")
    warning.kind, warning.site = kind, site
    warnings.warn_explicit(warning, KernelWarning, *site, registry=_shown.setdefault(site.file, {}))


def is_silenced_in_source(kind: str, site: Site) -> bool:
    text = "".join(linecache.getline(site.file, line) for line in syntax.place(*site).own_lines)
    return any(not kinds or kind in re.split(r"[\s,]+", kinds) for kinds in _COMMENT.findall(text))
