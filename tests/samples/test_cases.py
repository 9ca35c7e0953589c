"""Every sample's own cases: all of them in emu, and the quick ones as device code."""

import math
import re

import pytest
import torch

from tilebook.check import runner, selection
from tilebook.check.dry_run import kernels_of
from tilebook.check.verify import Judge
from tilebook.contract import catalog

pytest.importorskip("pypto")
CPU = torch.device("cpu")
OPERATORS = [op for folder in catalog.samples_in(catalog.shipped_folder()) for op in catalog.operators(folder)]
each_sample = pytest.mark.parametrize("folder", catalog.samples_in(catalog.shipped_folder()), ids=lambda f: f.name)


def each(chosen):
    return pytest.mark.parametrize("chosen", chosen, ids=lambda c: f"{c.operator.name}-{c.case.name}-{c.dtype}")


@each(selection.checks(OPERATORS, "emu", everything=True))
def test_passes_in_emu_with_no_warning(chosen):
    row = runner.check(*chosen, "emu", CPU)
    assert (row["problem"], row["notes"]) == (None, [])


def quick_cases(folder):
    return selection.checks([operator for operator in OPERATORS if operator.folder == folder], "sim")


@each_sample
def test_the_default_run_passes_in_sim(folder):
    seen = set()
    for one in quick_cases(folder):
        row = runner.check(*one, "sim", CPU, compiled=one.case.compiled, seen=seen)
        assert (row["problem"], [note for note in row["notes"] if note != "in emu only"]) == (None, []), one


@each_sample
def test_the_quick_cases_reach_every_kernel(folder):
    """The check runs each kernel that they reach as device code."""
    from tilebook.ascend import private

    reached = set()
    for operator, case, dtype in quick_cases(folder):
        judge = Judge(operator, operator.arguments(case, dtype), "emu")
        reached |= {
            private.source_function(kernel).__name__ for kernel in kernels_of(judge, "emu", case.check_gradients)
        }
    source = "".join(file.read_text() for file in catalog.files_of(folder, cuda=False))
    assert set(re.findall(r"^ *@pypto\.frontend\.jit.*?def (\w+)", source, re.DOTALL | re.MULTILINE)) <= reached


def test_every_operator_has_a_model_sized_case():
    for operator in OPERATORS:
        assert max(math.prod(case.shape) for case in operator.cases) > 4_000_000, operator.name
