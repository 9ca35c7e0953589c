"""A sample can be copied, stripped to its plain files, and edited into another operator.

edits/NAME.py has a sample's EDITS: for each file of `tilebook new mine --from NAME`, the text to replace.
It sets FAST_FOLLOWS if fast/ takes the formula from the plain files, and so stays right.
"""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

from tilebook import cli
from tilebook.check import runner, selection
from tilebook.check.standard import StandardCase
from tilebook.contract import catalog, layout
from tilebook.contract.operator import as_tuple
from tilebook.runtime import call

pytestmark = pytest.mark.usefixtures("cpu")
SAMPLES = {folder.name: folder for folder in catalog.samples_in(catalog.shipped_folder())}
EDITED = sorted(file.stem for file in Path(__file__).with_name("edits").glob("*.py"))
NEAR = 12  # lines below an EDIT mark that it speaks for


def own_quick_cases(folder):
    return [one for one in selection.checks(catalog.operators(folder), "emu") if not isinstance(one.case, StandardCase)]


def problems(chosen):
    return (runner.check(*one, "emu", torch.device("cpu"))["problem"] for one in chosen)


@pytest.mark.parametrize("name", SAMPLES)
def test_it_passes_without_fast_and_the_twin(name, tmp_path):
    optional = shutil.ignore_patterns(layout.FAST, layout.CUDA, "*_cuda.py", "__pycache__")
    folder = shutil.copytree(SAMPLES[name], tmp_path / "copy", ignore=optional)
    firsts = {one.operator: one for one in reversed(own_quick_cases(folder))}  # test_cases.py has the others
    assert set(problems(firsts.values())) == {None}


def edits_of(name):
    return runpy.run_path(str(Path(__file__).with_name("edits") / f"{name}.py"))


def edited_copy(name, parent, *flags):
    assert cli.main(["new", "mine", "--from", name, "--dir", str(parent), *flags]) == 0
    for file, edits in edits_of(name)["EDITS"].items():
        text = (parent / "mine" / file).read_text()
        for old, new in edits.items():
            assert text.count(old) == 1, (file, old)
            lines = (text[: text.index(old)] + text[text.index(old) :].partition("\n")[0]).splitlines()
            assert any("# EDIT:" in line for line in lines[-NEAR - 1 :]), f"no EDIT mark leads to {old!r} in {file}"
            text = text.replace(old, new)
        (parent / "mine" / file).write_text(text)
    return parent / "mine"


@pytest.mark.parametrize("name", EDITED)
def test_its_marked_lines_make_another_operator(name, tmp_path):
    folder = edited_copy(name, tmp_path)
    chosen = own_quick_cases(folder)
    assert set(problems(chosen)) == {None}

    originals = dict(zip(catalog.operators(folder), catalog.operators(SAMPLES[name]), strict=True))

    def results(operator, case, dtype):
        arguments = operator.arguments(case, dtype)
        outputs = as_tuple(call.call(operator, arguments, "emu"))
        return [each.double().nan_to_num() for each in (*outputs, *(arguments[at] for at in operator.changed_places))]

    assert any(
        not all(map(torch.equal, results(*one), results(originals[one.operator], *one[1:]))) for one in chosen
    ), "the edits change nothing"


@pytest.mark.parametrize("name", [name for name in EDITED if (SAMPLES[name] / layout.FAST).is_dir()])
def test_a_fast_folder_with_the_old_formula_fails(name, tmp_path):
    folder = edited_copy(name, tmp_path, "--fast")
    problem = next(filter(None, problems(selection.checks(catalog.operators(folder), "emu"))), "it passed")
    if edits_of(name).get("FAST_FOLLOWS"):
        assert problem == "it passed"
    else:
        assert "the plain kernel passes, but fast/ does not" in problem and "delete that folder" in problem
