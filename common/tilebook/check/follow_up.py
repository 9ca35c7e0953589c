"""What helps after a case has failed: the command that repeats it, and the place where a debugger should stop."""

import os
import shlex
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from torch import Tensor

from tilebook.check.selection import Chosen
from tilebook.contract import catalog
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import SEED, Case
from tilebook.contract.precision import Comparison
from tilebook.tiling import chip


def command(target: Path, chosen: Chosen, mode: str, settings: Sequence[str] = ()) -> str:
    """`target` is the sample's folder, or the file that was named."""
    operator, case, dtype = chosen
    place = os.path.join(".", os.path.relpath(target)) if target.is_relative_to(Path.cwd()) else str(target)
    words = ["tilebook", "check", place]
    words += [f"--case={operator.name}"] if len(catalog.operators(operator.folder)) > 1 else []
    words += [f"--shape={shape_name(case.shape)}" if case.name == Case.CUSTOM else f"--case={case.name}"]
    words += ["--all"] if (case.name, case.shape) in [(each.name, each.shape) for each in operator.benchmarks] else []
    words += [f"--dtype={dtype_name(dtype)}", f"--run_mode={mode}", *(f"--set={setting}" for setting in settings)]
    words += [f"--seed={SEED.get()}"] if SEED.get() else []
    words += [f"--chip={os.environ[chip.VARIABLE]}"] if os.environ.get(chip.VARIABLE) else []
    return shlex.join(words)


def stop_of(evidence: Exception | Comparison | None, folder: Path, arguments: dict[str, Any]) -> TracebackType | None:
    """A traceback that ends in the sample's line that raised, or else in a frame that holds the wrong values."""
    if isinstance(evidence, Exception):
        entries = list(traceback.walk_tb(evidence.__traceback__))
        own = [at for at, (frame, _) in enumerate(entries) if Path(frame.f_code.co_filename).is_relative_to(folder)]
        last = evidence.__traceback__
        for _ in range(own[-1] if own else len(entries) - 1):
            last = last and last.tb_next
        if last:
            last.tb_next = None
        return evidence.__traceback__
    try:
        failed_case(evidence.got if evidence else None, evidence.reference if evidence else None, arguments)
    except AssertionError as stop:
        return stop.__traceback__


def failed_case(got: Tensor | None, reference: Tensor | None, arguments: dict[str, Any]) -> NoReturn:
    raise AssertionError("`got` is the output that failed, beside its fp64 `reference` and the `arguments` by name")
