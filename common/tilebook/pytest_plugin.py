"""`pytest --tilebook DIR` collects the cases of each spec.py as tests. Without that flag, nothing more is imported."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pytest

from tilebook import runtime
from tilebook.cli import options
from tilebook.contract import catalog, layout
from tilebook.errors import TilebookError

if TYPE_CHECKING:
    from tilebook.check.selection import Chosen


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilebook")
    group.addoption("--tilebook", action="store_true", help="collect the quick cases of each spec.py as tests")
    group.addoption("--tilebook-all", action="store_true", help="every case in every dtype")
    group.addoption("--tilebook-mode", choices=runtime.MODES, help="default: npu on an NPU box, else sim")
    group.addoption("--tilebook-seed", type=options.seed, default=0, help="for the random inputs")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "SpecFile | None":
    if file_path.name == layout.SPEC and parent.config.getoption("tilebook") and layout.is_sample(file_path.parent):
        return SpecFile.from_parent(parent, path=file_path)
    return None


class CaseFailed(AssertionError):
    pass


class SpecFile(pytest.File):
    def collect(self) -> Iterator["CaseItem"]:
        from tilebook.check import selection
        from tilebook.contract.dtypes import dtype_name

        self.mode = self.config.getoption("tilebook_mode") or runtime.default_mode()
        self.on_device: set[object] = set()
        folder = self.path.parent
        if runtime.is_cuda(self.mode) and not catalog.kernel_file(folder, cuda=True):
            pytest.skip("it has no Triton kernel", allow_module_level=True)
        try:
            found = selection.checks(catalog.operators(folder), self.mode, (), self.config.getoption("tilebook_all"))
        except TilebookError as error:
            raise self.CollectError(str(error)) from None
        for one in found:
            name = f"{one.operator.name}-{one.case.name}-{dtype_name(one.dtype)}"
            yield CaseItem.from_parent(self, name=name, chosen=one, spec=self)


class CaseItem(pytest.Item):
    def __init__(self, *, chosen: "Chosen", spec: SpecFile, **others: Any) -> None:
        super().__init__(**others)
        self.chosen, self.spec = chosen, spec

    def runtest(self) -> None:
        from tilebook.check import follow_up, runner
        from tilebook.contract.operator import seeded

        mode, (operator, case, dtype) = self.spec.mode, self.chosen
        device, _ = runtime.backend_for(mode).prepare()

        def fail(problem: str, stop: TracebackType | None) -> None:
            again = follow_up.command(operator.folder, self.chosen, mode)
            raise CaseFailed(f"{problem}\nAgain: {again}").with_traceback(stop)  # where pytest's --pdb stops

        compiled, seen = case.compiled or self.config.getoption("tilebook_all"), self.spec.on_device
        with seeded(self.config.getoption("tilebook_seed")):
            row = runner.check(operator, case, dtype, mode, device, compiled=compiled, seen=seen, on_failure=fail)
        for note in row["notes"]:
            if note.startswith("warning: "):
                warnings.warn_explicit(note.removeprefix("warning: "), UserWarning, str(self.path), 0)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CaseFailed | TilebookError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
