"""Runs an operator on one set of arguments, and judges all that it wrote."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilebook.check import products
from tilebook.contract.backward import Gradients
from tilebook.contract.bounds import way_out
from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.contract.precision import Comparison
from tilebook.errors import SetupError
from tilebook.report import Row
from tilebook.runtime import backend_for, call

# Every output byte is set to one of these before each of the two runs. An element that keeps its prefill both
# times was never written. One run cannot show that, since any prefill, NaN included, may be the right answer.
PREFILLS = (0xFF, 0x5A)

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Run = Callable[[Sequence[Tensor]], None]


@dataclasses.dataclass
class Verdict:
    problem: str | None
    figures: dict[str, float | None]  # the worst over the outputs
    outputs: list[Row] = dataclasses.field(default_factory=list)  # the name, figures and verdict of each
    evidence: Exception | Comparison | None = None  # what the problem came from, for a debugger

    @property
    def passed(self) -> bool:
        return self.problem is None


class Attempt(NamedTuple):
    outputs: Sequence[Tensor]  # as they were made, with what a backward keeps
    results: list[Tensor]  # the outputs to judge and then the changed arguments, beside the references
    prefill: int

    def holds_prefill(self) -> bool:
        return any((_bits(result) == _pattern(self.prefill, result)).any() for result in self.results)


def verify(operator: Operator, arguments: Arguments, mode: str | None = None, run: Run | None = None) -> Verdict:
    """Check `operator` in `mode`. A `run(outputs)` function, if given, is checked in place of its kernel."""
    judge = Judge(operator, arguments, mode)
    return judge.verdict(*(judge.attempt(prefill, run) for prefill in PREFILLS))


class Judge:
    """Holds the right answer for one set of arguments, which any number of attempts are held to."""

    def __init__(self, operator: Operator, arguments: Arguments, mode: str | None) -> None:
        self.operator, self.arguments, self.mode = operator, arguments, mode
        self.originals = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        self.device = operator.place(call.allocate(operator, arguments), arguments).device
        backend = backend_for(mode) if mode else None if self.device.type == "cpu" else call.backend_of(self.device)
        self.comparable = backend.for_reference if backend else lambda value: value
        self.named = operator.named(tuple(map(self.comparable, self.originals)))

    def of(self, operator: Operator) -> "Judge":
        """A judge of another launch for the same spec, which shares the answers that this one has worked out."""
        other = copy.copy(self)
        other.operator = operator
        return other

    def restore(self) -> None:
        """Undo what the operator wrote in place."""
        for place in self.operator.changed_places:
            self.arguments[place].copy_(self.originals[place])

    def attempt(self, prefill: int, run: Run | None = None, mode: str | None = None) -> Attempt:
        operator, changed = self.operator, [self.arguments[place] for place in self.operator.changed_places]
        self.restore()
        outputs = call.allocate(operator, self.arguments)
        for output in outputs:
            _bits(output).fill_(_pattern(prefill, output))
        if run:
            run(outputs)
        else:
            call.launch(operator, outputs, self.arguments, mode or self.mode)
        results = [*outputs[: len(outputs) - operator.kept], *(tensor.clone() for tensor in changed)]
        return Attempt(outputs, list(map(self.comparable, results)), prefill)

    def verdict(self, *attempts: Attempt) -> Verdict:
        first, last = attempts[0], attempts[-1]
        names, bounds = self._names_and_bounds(len(first.results))
        problem, evidence = self._changed_input(), None
        rows: list[Row] = []
        for name, got, reference in zip(names, first.results, self.references, strict=True):
            if reference.shape != got.shape:
                label = "the output" if len(names) == 1 else name
                return Verdict(f"{label} has shape {list(got.shape)}, the reference {list(reference.shape)}", {})
        for index, (name, bound) in enumerate(zip(names, bounds, strict=True)):
            c = self._comparison(first, index, names)
            if self.operator.is_backward and not c.got.numel():
                continue
            found = None
            if len(attempts) > 1 and name not in self.operator.changes:
                kept_prefill = [_bits(a.results[index]) == _pattern(a.prefill, c.got) for a in attempts]
                found = c.everywhere(~(kept_prefill[0] & kept_prefill[1]), "nothing was written")
            found = found or c.special_values()
            if not found and (beyond := bound(c)):
                found = beyond + (self._went_to_a_copy(name, c) or way_out(c, bound))
            again = self._comparison(last, index, names)
            if not found and not same_bits(c.got, again.got):
                found = again.special_values() or bound(again)
                if self.operator.is_backward:
                    found = found or "two runs gave different bits; sum in a fixed order, with no atomic adds"
            if found and not problem:
                problem = f"{name}: {found}" if len(names) > 1 or self.operator.is_backward else found
                evidence = c
            rows.append(
                {"name": name, "dtype": c.dtype, "shape": list(c.got.shape), **c.figures(), "passed": not found}
            )
        figures = {
            key: None if any(row[key] is None for row in rows) else max((row[key] for row in rows), default=0.0)
            for key in ("max_error", "torch_error", "mere", "mare")
        }
        return Verdict(problem, figures, rows, evidence)

    @functools.cached_property
    def references(self) -> tuple[Tensor, ...]:
        named = {name: _as_fp64(value) for name, value in self.named.items()}
        dtypes = {name: value.dtype for name, value in self.named.items() if isinstance(value, Tensor)}
        return as_tuple(self.operator.run_reference(named, dtypes))

    @functools.cached_property
    def _peers(self) -> list[Tensor] | None:
        return self._eager(self.originals)

    @functools.cached_property
    def _widened_peers(self) -> list[Tensor] | None:
        return self._eager([value.float() if _is_narrow(value) else value for value in self.originals])

    def _peer(self, index: int, dtype: torch.dtype) -> Tensor | None:
        """A reference is written for fp64. Among mixed dtypes it would do parts of an fp32 result in 16 bits."""
        spec = self.operator.forward if isinstance(self.operator, Gradients) else self.operator
        given = [self.named[name] for name in spec.parameters if isinstance(self.named[name], Tensor)]
        is_mixed = any(map(_is_narrow, given)) and any(value.dtype == torch.float32 and value.dim() for value in given)
        is_widened = spec.eager is spec.reference and is_mixed and dtype == torch.float32
        peers = self._widened_peers if is_widened else self._peers
        return peers[index] if peers and index < len(peers) else None

    def _eager(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        operator = self.operator
        try:
            with products.quick_for(arguments):
                outputs = as_tuple(operator.eager(**operator.named(tuple(arguments))))
        except RuntimeError as error:
            # PyTorch has no kernel for these dtypes. torch_npu says so with a plain RuntimeError.
            is_default = operator.eager is operator.reference or operator.is_backward
            if isinstance(error, NotImplementedError) or self.device.type == "npu" or is_default:
                return None
            raise
        return list(map(self.comparable, outputs))

    def _names_and_bounds(self, count: int) -> tuple[Sequence[str], Sequence[Any]]:
        operator = self.operator
        names = [*operator.output_names(count - len(operator.changes)), *operator.changes]
        bounds = [operator.bound] * count if callable(operator.bound) else operator.bound
        for part, given in ("reference", self.references), ("outputs", names), ("bound", bounds):
            if len(given) != count:
                raise SetupError(
                    f"{operator.name} has {count} outputs, with any argument that it changes, but its `{part}` gives "
                    f"{len(given)}. Every output is compared, so give one for each in {operator.folder / 'spec.py'}."
                )
        return names, bounds

    def _comparison(self, attempt: Attempt, index: int, names: Sequence[str]) -> Comparison:
        got, reference = attempt.results[index], self.references[index]
        if self.operator.is_backward:  # where the derivative does not exist, frameworks and formulas differ
            got = torch.where(reference.isfinite(), got, reference.to(got.dtype))
        outputs, references = (dict(zip(names, each, strict=True)) for each in (attempt.results, self.references))
        before = self.named[names[index]] if index >= len(names) - len(self.operator.changes) else None
        return Comparison(got, reference, self._peer(index, got.dtype), self.named, outputs, references, before)

    def _went_to_a_copy(self, name: str, c: Comparison) -> str:
        if c.before is None or self.operator.named(self.arguments)[name].is_contiguous():
            return ""
        advice = (
            f"\n`{name}` is strided, and is as it was. If the kernel wrote to a .contiguous() copy, copy that back."
        )
        return advice if same_bits(c.got, c.before) else ""

    def _changed_input(self) -> str | None:
        for name, value, original in zip(self.operator.parameters, self.arguments, self.originals, strict=True):
            if isinstance(value, Tensor) and name not in self.operator.changes and not same_bits(value, original):
                return f'the kernel changed its input `{name}`; if that is meant, declare changes=("{name}",)'
        return None


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(_bits(a), _bits(b))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_SAME_SIZE_INTEGER[tensor.element_size()])


def _pattern(byte: int, tensor: Tensor) -> int:
    return int.from_bytes(bytes([byte]) * tensor.element_size(), "little", signed=tensor.element_size() > 1)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4


def _as_fp64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
