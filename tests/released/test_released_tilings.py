"""tilings.json was written by release e94d8a6, with an entry for each rule of each of its operators.

An entry names the case that it is for, or else was tuned on its shape.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("pypto")

from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.dtypes import parse_shape
from tilebook.contract.operator import Case
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import choice

FILE = Path(__file__).with_name("tilings.json")
ENTRIES = json.loads(FILE.read_text())["entries"]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: f"{entry['operator']}-{entry['rule']}")
def test_a_tuned_tiling_stays_in_force(entry, tilings_file):
    """If a rule's name, arguments or fields have changed, users lose what they tuned."""
    shutil.copy(FILE, tilings_file)
    name = entry["operator"].removesuffix("_backward")
    operator = next(op for op in catalog.select(name) if op.name == name)
    operator = operator if name == entry["operator"] else gradients_of(operator)
    if "case" in entry:
        case = next(case for case in (*operator.benchmarks, *operator.cases) if case.name == entry["case"])
    else:
        axis = {"dim": 0} if entry["rule"] == "choose_budget" else {}
        case = Case("tuned", parse_shape(entry["shape"]), dtypes=[torch.float32], **axis)
    with choice.observed() as requests:
        kernel_calls(operator, operator.arguments(case, case.dtypes[0], "meta"))
    assert entry["tiling"] in [dataclasses.asdict(each.tiling) for each in requests if each.origin == "modelled"]
