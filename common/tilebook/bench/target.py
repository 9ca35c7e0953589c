"""Which cases `tilebook bench` or `tilebook tune` was asked for."""

from collections.abc import Sequence
from typing import NamedTuple

from tilebook.check import selection
from tilebook.check.selection import Chosen
from tilebook.contract import catalog
from tilebook.contract.operator import Operator
from tilebook.errors import SetupError
from tilebook.runtime import is_cuda


class Target(NamedTuple):
    """The command line's own words, so that another process can find the same cases."""

    names: Sequence[str]  # none means every sample that has a kernel for the mode
    mode: str
    shape: str | None = None
    dtype: str | None = None
    cases: Sequence[str] = ()
    settings: Sequence[str] = ()
    backward: bool = False

    def chosen(self) -> list[Chosen]:
        if self.shape is not None and self.cases:
            raise SetupError("Give either --case or --shape, not both.")
        operators = selection.taking(self._operators(), self.settings)
        found = [
            one
            for operator in operators
            for one in selection.benchmarks(operator, self.mode, self.shape, self.dtype, self.cases, self.settings)
        ]
        if unknown := set(self.cases) - {one.case.name for one in found}:
            cases = (case for operator in operators for case in (*operator.benchmarks, *operator.cases))
            known = dict.fromkeys(case.name for case in cases if case.runs_on(is_cuda(self.mode)))
            raise SetupError(f"No case is named {min(unknown)!r} in {self.mode} mode. The cases: {', '.join(known)}.")
        return [selection.backward(one) for one in found] if self.backward else found

    def _operators(self) -> list[Operator]:
        return [operator for name in self.names for operator in catalog.select(name)] or [
            operator
            for folder in catalog.all_samples()
            if catalog.kernel_file(folder, is_cuda(self.mode), self.backward)
            for operator in catalog.operators(folder)
        ]
