"""Takes one set of arguments through a sample's launches: the plain ones and fast/'s, forward and backward."""

import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilebook.check import dry_run
from tilebook.check.inputs import is_out_of_memory
from tilebook.check.launches import examine
from tilebook.check.verify import PREFILLS, Attempt, Judge, Verdict, verify
from tilebook.contract import catalog, layout
from tilebook.contract.backward import Gradients, gradients_of
from tilebook.contract.operator import Arguments, Operator
from tilebook.errors import TilebookError, UnsupportedError
from tilebook.runtime import backend_for


class Extent(NamedTuple):
    """What a check does beside the forward launch."""

    gradients: bool
    other_tilings: bool
    at_length: bool  # see `examine`


def check_plain_and_fast(judge: Judge, mode: str, extent: Extent, notes: set[str]) -> Verdict:
    """Both are held to the spec. The figures are those of the one with the larger error."""
    operator, backend = judge.operator, backend_for(mode)
    plain = judge.of(catalog.plain(operator))
    with backend.notes() as said:
        verdict, done = _check_passes(plain, mode, extent, notes)
    if not verdict.passed or plain.operator is operator:
        notes |= said
        return verdict
    try:
        with backend.notes() as said_of_fast:
            fast, also_done = _check_passes(plain.of(operator), mode, extent._replace(at_length=False), notes, done)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UnsupportedError):
            raise
        problem = str(error) if isinstance(error, TilebookError) else traceback.format_exc()
        fast, also_done = Verdict(problem, {}, evidence=error), []
    # A plain kernel need only be right: where fast/ goes another way, its spills slow no call.
    replaced = any(not each.is_the_same for each in also_done)
    notes |= said_of_fast | {note for note in said if not (replaced and "spill" in note)}
    if fast.problem:
        folder = operator.folder / (layout.CUDA if backend.cuda else layout.FAST)
        advice = catalog.edit_or_delete(folder)
        problem = fast.problem.removesuffix(advice).rstrip()
        fast.problem = f"the plain kernel passes, but {folder.name}/ does not: {problem}\n{advice}"
        return fast
    return max(verdict, fast, key=lambda each: each.figures.get("max_error") or 0)


class _Pass(NamedTuple):
    """A forward, keeping or backward launch that has been judged."""

    judge: Judge
    verdict: Verdict
    outputs: Sequence[Tensor]
    is_the_same: bool = False  # as the plain one, so that it was not run


def _check_passes(
    forward: Judge, mode: str, extent: Extent, notes: set[str], plain: Sequence[_Pass] = ()
) -> tuple[Verdict, list[_Pass]]:
    """Forward, and then backward. One that does just what its counterpart in `plain` did is not run again."""
    done: list[_Pass] = []

    def judged(operator: Operator, arguments: Arguments, run: Callable[[Judge], tuple[Verdict, Attempt]]) -> _Pass:
        earlier = plain[len(done)] if len(done) < len(plain) else None
        if earlier and done and isinstance(operator, Gradients) and operator.keeping:
            earlier = earlier if done[-1].is_the_same else None  # else other tensors were kept
        if earlier:
            earlier.judge.restore()
        if earlier and dry_run.do_the_same(earlier.judge.operator, operator, earlier.judge.arguments, mode):
            done.append(earlier._replace(is_the_same=True))
        else:
            judge = earlier.judge.of(operator) if earlier else Judge(operator, arguments, mode) if done else forward
            verdict, attempt = run(judge)
            done.append(_Pass(judge, verdict, attempt.outputs))
        return done[-1]

    def in_full(judge: Judge) -> tuple[Verdict, Attempt]:
        return examine(judge, mode, extent.at_length and not judge.operator.is_backward, extent.other_tilings)

    def once(judge: Judge) -> tuple[Verdict, Attempt]:
        attempt = judge.attempt(PREFILLS[0])
        return judge.verdict(attempt), attempt

    arguments = forward.arguments
    _, verdict, outputs, _ = judged(forward.operator, arguments, in_full)
    backward = gradients_of(forward.operator) if verdict.passed and extent.gradients else None
    if not backward or not _has_gradients_to_check(backward, forward, outputs, mode, notes):
        return verdict, done
    if callable(backward.forward.backward):
        last = _check_formula(backward, backward.after(arguments, outputs), outputs, mode)
    else:
        if backward.keeping:  # what it keeps is judged by the gradients that come of it
            _, kept, outputs, _ = judged(backward.keeping, arguments, once)
            if kept.problem:
                return Verdict(f"launch_keeping: {kept.problem}", verdict.figures, verdict.outputs, kept.evidence), done
        last = judged(backward, backward.after(arguments, outputs), in_full).verdict
    return Verdict(last.problem, verdict.figures, verdict.outputs + last.outputs, last.evidence), done


def _has_gradients_to_check(
    backward: Gradients, forward: Judge, outputs: Sequence[Tensor], mode: str, notes: set[str]
) -> bool:
    if not backward.needed(forward.arguments):
        return False
    for got, wanted in zip(outputs, forward.references, strict=False):
        if not wanted.is_floating_point() and not torch.equal(forward.comparable(got).long(), wanted.long()):
            notes.add("gradients not checked: the reference broke ties in another way")
            return False
    if callable(backward.forward.backward) or catalog.kernel_file(backward.folder, backend_for(mode).cuda, True):
        return True
    notes.add("no backward kernel")
    return False


def _check_formula(backward: Gradients, arguments: Arguments, outputs: Sequence[Tensor], mode: str) -> Verdict:
    """For a `backward` that is a Python function."""
    forward, formula = backward.forward, backward.forward.backward
    grads, own = arguments[1 : 1 + len(outputs)], arguments[1 + len(outputs) :]

    def run(gradients: Sequence[Tensor]) -> None:
        assert callable(formula)
        found = dict(zip(forward.parameters, formula(*grads, *outputs, *own), strict=False))
        for name, gradient in zip(backward.of, gradients, strict=True):
            if gradient.numel():
                gradient.zero_() if found.get(name) is None else gradient.copy_(found[name].sum_to_size(gradient.shape))

    return verify(backward, arguments, mode, run)
