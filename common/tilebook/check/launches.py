"""Checks what right values alone cannot show: that a kernel made them, and that its other tilings make them too."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tilebook.check.dry_run import ZeroedScratch
from tilebook.check.verify import PREFILLS, Attempt, Judge, Verdict, same_bits
from tilebook.errors import KernelError
from tilebook.runtime import backend_for, call
from tilebook.tiling import chip, choice

_PRODUCTION = 65_536  # times a case's dynamic sizes
_SMALL_INPUT = 2**21  # elements; a larger case crosses many blocks as it is


def examine(judge: Judge, mode: str, at_length: bool, other_tilings: bool = True) -> tuple[Verdict, Attempt]:
    """The verdict on everything, and one attempt. `at_length` also compiles the tiling of the largest calls."""
    backend = backend_for(mode)
    dry = None
    with backend.kernels_off() as kernels, ZeroedScratch(), contextlib.suppress(Exception):
        dry = judge.attempt(PREFILLS[0])  # whatever goes wrong here, the real launch shows it
    with choice.observed() as requests:
        attempts = [judge.attempt(PREFILLS[0])]
        # sim is slow and always gives the same bits, so it runs again only to tell what was never written.
        if mode != "sim" or attempts[0].holds_prefill():
            attempts.append(judge.attempt(PREFILLS[1]))
    verdict = judge.verdict(*attempts)
    if verdict.passed and dry:
        verdict.problem = _not_from_a_kernel(judge, mode, dry, attempts[0], len(kernels))
    tensors = [value for value in (*judge.arguments, *attempts[0].outputs) if isinstance(value, Tensor)]
    if verdict.passed and other_tilings and max(tensor.numel() for tensor in tensors) <= _SMALL_INPUT:
        for pick, described in _other_tilings(requests):
            other_mode = mode if at_length and pick is _production else backend.rehearsal
            if other_mode and (other := _try_tilings(judge, pick, other_mode, attempts[0])) and other.problem:
                verdict.problem, verdict.evidence = f"with {described}: {other.problem}", other.evidence
                break
    return verdict, attempts[0]


def _not_from_a_kernel(judge: Judge, mode: str, dry: Attempt, real: Attempt, kernels: int) -> str | None:
    given = [value for value in judge.arguments if isinstance(value, Tensor)]
    if not all(tensor.numel() for tensor in given) and not kernels:
        return None
    if not kernels and any(result.numel() for result in real.results) and not _uses_a_library(judge, mode):
        return "the launch ran no kernel, so its values show nothing about one"
    # Values that are all alike, such as zeros, may well come out the same.
    if kernels and all(map(same_bits, dry.results, real.results)) and any(map(_is_varied, dry.results)):
        changed = zip(judge.operator.changes[::-1], real.results[::-1], strict=False)
        if not any(same_bits(judge.named[name], result) for name, result in changed):
            return "the launch gives the same values with its kernels switched off, so no kernel made them"
    return None


def _uses_a_library(judge: Judge, mode: str) -> bool:
    """On a GPU some calls are best left to cuBLAS. That passes if the operator's first case does run a kernel."""
    backend, operator = backend_for(mode), judge.operator
    if not backend.cuda or not (cases := [case for case in operator.cases if case.runs_on(cuda=True)]):
        return False
    with backend.kernels_off() as kernels, ZeroedScratch():
        call.call(operator, operator.arguments(cases[0], cases[0].dtypes[0], judge.device), mode)
    return bool(kernels)


def _is_varied(tensor: Tensor) -> bool:
    values = tensor.flatten()[:4096].double()
    return len(values[values.isfinite()].unique()) > 2


def _production(tunable: choice.Tunable[Any], problem: choice.Problem) -> Any:
    sizes = [min(size * _PRODUCTION, chip.MAX_ELEMENTS) for size in problem[: tunable.dynamic]]
    tiling = tunable.by_rule(*sizes, *problem[tunable.dynamic :])
    return tiling if tunable.space(*problem).fits(tiling) else None


def _small(tunable: choice.Tunable[Any], problem: choice.Problem) -> Any:
    space = tunable.space(*problem)
    tiling = space.small or space.rule
    for field, values in () if space.small else space.vary.items():
        if values and space.fits(smaller := dataclasses.replace(tiling, **{field: min(values)})):
            tiling = smaller
    return tiling if space.fits(tiling) else None


def _other_tilings(requests: list[choice.Request]) -> Iterator[tuple[choice.Force, str]]:
    for pick, kind in (_small, "small blocks"), (_production, "the tiling of the largest calls"):
        others = []
        for request in requests:
            with chip.using(request.chip):
                if (tiling := pick(request.tunable, request.problem)) not in (None, request.tiling):
                    others.append(str(tiling))
        if others:
            yield pick, f"{kind}, {' and '.join(dict.fromkeys(others))}"


def _try_tilings(judge: Judge, pick: choice.Force, mode: str, usual: Attempt) -> Verdict | None:
    try:
        with choice.forced(pick):
            attempt = judge.attempt(PREFILLS[0], mode=mode)
    except KernelError as error:
        return Verdict(str(error), {}, evidence=error)
    return None if all(map(same_bits, attempt.results, usual.results)) else judge.verdict(attempt)
