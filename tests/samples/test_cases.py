"""Every sample's own cases: all of them in emu, and the quick ones through PyPTO's compiler."""

import math

import pytest
import torch

from tilebook.check import runner, selection
from tilebook.contract import catalog

pytest.importorskip("pypto")
CPU = torch.device("cpu")
OPERATORS = [op for folder in catalog.samples_in(catalog.shipped_folder()) for op in catalog.operators(folder)]


def each(chosen):
    return pytest.mark.parametrize("chosen", chosen, ids=lambda c: f"{c.operator.name}-{c.case.name}-{c.dtype}")


@each(selection.checks(OPERATORS, "emu", everything=True))
def test_passes_in_emu_with_no_warning(chosen):
    row = runner.check(*chosen, "emu", CPU)
    assert (row["problem"], row["notes"]) == (None, [])


@each([chosen for chosen in selection.checks(OPERATORS, "sim") if chosen.case.compiled])
def test_passes_in_sim(chosen):
    row = runner.check(*chosen, "sim", CPU)
    assert (row["problem"], row["notes"]) == (None, [])


def test_every_operator_has_a_model_sized_case():
    for operator in OPERATORS:
        assert max(math.prod(case.shape) for case in operator.cases) > 4_000_000, operator.name
