"""The cases that every operator gets: sliced, transposed and empty inputs, made from its first quick case."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.check.verify import verify
from tilebook.contract.backward import gradients_of
from tilebook.contract.operator import Case, Operator, Shape, as_tuple

_BEFORE, _AFTER = 3, 4  # columns around a slice: odd, so that its rows start off any alignment


def _sliced(tensor: Tensor) -> Tensor:
    """The same values, inside a larger tensor. Around them is NaN, which shows if it is read."""
    *outer, width = tensor.shape
    shape = (*outer, _BEFORE + width + _AFTER) if outer else (2 * width,)
    whole = torch.full(shape, math.nan if tensor.is_floating_point() else 1, device=tensor.device).to(tensor.dtype)
    return (whole[..., _BEFORE:-_AFTER] if outer else whole[::2]).copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    """The same values, with the last two axes swapped in memory."""
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


class StandardCase(Case):
    """Another case's arguments, with `change` made to those that `names` lists, or with an empty first axis."""

    def __init__(
        self,
        name: str,
        operator: Operator,
        base: Case,
        change: Callable[[Tensor], Tensor] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
            source = Case(name, shape, example=base.example).with_settings(base.replace)
            named = operator.named(operator.arguments(source, dtype, torch.empty(0).device))
            return named | {each: change(named[each]) for each in names if change and isinstance(named[each], Tensor)}

        shape = base.shape if change else (0, *base.shape[1:])
        super().__init__(
            name, shape, dtypes=base.dtypes, quick=base.quick, only=base.only, example=example, compiled=False
        )
        self.check_gradients = base.check_gradients
        self._recipe = operator, base, change, names

    def with_settings(self, settings: Mapping[str, Any]) -> Case:
        operator, base, change, names = self._recipe
        return StandardCase(self.name, operator, base.with_settings(settings), change, names) if settings else self


def cases_of(operator: Operator) -> list[Case]:
    """Its own cases, and the standard ones whose names those have not taken."""
    return [*operator.cases, *_standard_cases(operator)]


@functools.cache
def _standard_cases(operator: Operator) -> list[Case]:
    own = sorted(operator.cases, key=lambda case: (not case.quick, case.only is not None))
    if not own or operator.is_backward:
        return []
    found: list[Case] = []
    taken, base = {case.name for case in own}, own[0]
    for name, change in ("sliced", _sliced), ("transposed", _transposed):
        if name not in taken and (names := _accepted(operator, base, change)):
            found.append(StandardCase(name, operator, base, change, names))
    if "empty" not in taken and base.shape and _has_an_answer(operator, empty := StandardCase("empty", operator, base)):
        found.append(empty)
    return found


def _accepted(operator: Operator, base: Case, change: Callable[[Tensor], Tensor]) -> list[str]:
    """The arguments that the spec takes in that layout. It may, say, take a strided query but no strided cache."""
    try:
        named = operator.named(operator.arguments(base, base.dtypes[0]))
    except Exception:  # that case itself will say why
        return []
    names = []
    for name, value in named.items():
        try:
            if isinstance(value, Tensor) and value.dim() and not (changed := change(value)).is_contiguous():
                operator.infer(**named | {name: changed})
                named[name] = changed
                names.append(name)
        except Exception:  # however the spec refuses it
            continue
    return names


def _has_an_answer(operator: Operator, case: Case) -> bool:
    """Whether the spec's example, checks, reference and bounds all cope with it. No kernel is asked."""
    try:
        arguments = operator.arguments(case, case.dtypes[0])
        outputs = as_tuple(operator.infer(**operator.named(arguments)))
        verify(operator, arguments, run=lambda _: None)
        if case.check_gradients and (backward := gradients_of(operator)) and backward.needed(arguments):
            verify(backward, backward.arguments(case, case.dtypes[0]), run=lambda _: None)
    except Exception:
        return False
    return any(isinstance(value, Tensor) and not value.numel() for value in (*arguments, *outputs))
