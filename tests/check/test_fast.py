"""A sample's fast/ folder: who runs it, what the check asks of it, and which cases sim runs as device code."""

import shutil

import pytest
import torch

from tilebook.check import runner, selection
from tilebook.contract import catalog, layout
from tilebook.contract.operator import Case
from tilebook.errors import NoKernelError
from tilebook.runtime import backend_for, call

pytestmark = pytest.mark.usefixtures("cpu")
CPU = torch.device("cpu")
FORWARD = "from .. import mine as plain\n\n\ndef launch(out, x):\n    {}\n"


@pytest.fixture
def with_fast(own_sample):
    def write(body="plain.launch(out, x)", cases=None, **parts):
        folder = own_sample("mine", **parts)
        (folder / "fast").mkdir()
        (folder / "fast/forward.py").write_text(FORWARD.format(body))
        if cases:
            (folder / "fast/cases.py").write_text(f"from tilebook.spec import Case\n{cases}\n")
        return folder

    return write


def check(folder, *names):
    return runner.check(*selection.checks(catalog.operators(folder), "emu", names)[0], "emu", CPU)


def test_calls_take_fast_unless_the_plain_file_is_named(with_fast):
    folder, x = with_fast("out.fill_(7)"), torch.zeros(1, 4)
    for name, wanted in (folder, 7), (folder / "fast/forward.py", 7), (folder / "mine.py", 0.25):
        assert call.call(catalog.select(str(name))[0], (x,), "emu").tolist() == [[wanted] * 4]


@pytest.mark.parametrize(
    "body",
    [
        "plain.launch(out, x); out.mul_(2)",
        "plain.launch(out, x.flip(0))",
        "plain.launch(out[:-1], x[:-1])",
        "plain.launch(out, x, 'an argument that has gone')",
        "plain.launch(out, x)\n\nfrom ..mine import a_name_that_has_gone",
    ],
)
def test_a_wrong_fast_folder_fails_and_says_what_to_do(with_fast, body):
    problem = check(with_fast(body))["problem"]
    assert problem.startswith("the plain kernel passes, but fast/ does not")
    assert problem.endswith("or delete that folder.") and problem.count("delete that folder") == 1


def test_a_right_fast_folder_does_not_cover_for_the_plain_file(with_fast):
    folder = with_fast("plain.launch(out, x); out.div_(2)", after="out.mul_(2)")
    assert check(folder)["problem"].startswith("beyond")


@pytest.mark.parametrize(("body", "times"), [("plain.launch(out, x[:])", 1), ("plain.launch(out, x.clone())", 2)])
def test_the_same_calls_are_run_once(with_fast, monkeypatch, body, times):
    from tilebook import emu

    runs, run = [], emu.run_kernel
    monkeypatch.setattr(emu, "run_kernel", lambda *given, **options: runs.append(run(*given, **options)))
    (operator,) = catalog.operators(with_fast(body))
    counts = []
    for each in catalog.plain(operator), operator:
        assert runner.check(each, Case("any", (5, 8)), torch.float32, "emu", CPU)["problem"] is None
        counts.append(len(runs) - sum(counts))
    assert counts[1] == times * counts[0] > 0


def test_its_cases_keep_their_names_and_a_stale_one_is_blamed(with_fast):
    cases = "from ..spec import OPERATOR\nCASES = {OPERATOR: [Case('wide', (2, 99)), Case('old', (2, 9), eps=1.0)]}"
    folder = with_fast(cases=cases)
    assert check(folder, "wide")["passed"]
    assert "This case is in fast/cases.py" in check(folder, "old")["problem"]
    assert [case.name for case in catalog.operators(folder)[0].cases] == ["matrix", "rank_3", "wide", "old"]


@pytest.mark.parametrize("name", ["mine_int8", "mine_backward", "mine_cuda", "my", "fast"])
def test_a_copy_under_the_name_of_one_of_its_files_runs_the_right_ones(with_fast, tmp_path, name):
    folder = with_fast()
    (folder / "mine_int8.py").write_text("def helper(): ...\n")
    for file in "mine_backward.py", "mine_cuda.py":
        (folder / file).write_text("def launch(): ...\n")
    copy = shutil.copytree(folder, tmp_path / name)
    found = [file and file.name for file in (layout.plain_file(copy, *kind) for kind in layout.KINDS)]
    assert found == ["mine.py", "mine_backward.py", "mine_cuda.py", None]
    assert check(copy)["passed"]


def test_a_twin_whose_folder_is_gone_says_so(own_sample):
    folder = own_sample("mine")
    (folder / "mine_cuda.py").write_text("from .cuda.rows import launch\n")
    with pytest.raises(NoKernelError, match="Put that back, or delete this file too"):
        catalog.entry_function(catalog.operators(folder)[0], cuda=True)


def test_sim_runs_as_device_code_each_case_that_launches_a_new_kernel(monkeypatch):
    monkeypatch.setattr(backend_for("sim"), "scope", backend_for("emu").scope)  # only the choice is tested here
    chosen = selection.checks([catalog.shipped("rms_norm")], "sim", ["eps_matters", "width_1", "swapped_heads"])
    seen = set()
    rows = [runner.check(*one, "sim", CPU, compiled=False, seen=seen) for one in chosen if one.dtype == torch.float32]
    assert [(row["passed"], row["device_code"]) for row in rows] == [(True, True), (True, False), (True, True)]
    assert len(seen) == 4


def test_all_in_sim_adds_the_benchmarks_that_are_not_for_cuda_alone():
    def shapes(mode):
        return {one.case.shape for one in selection.checks([catalog.shipped("rms_norm")], mode, everything=True)}

    assert shapes("sim") - shapes("emu") == {(4096, 4096), (2048, 4096)}
