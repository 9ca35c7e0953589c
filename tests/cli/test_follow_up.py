"""After a failure: the command that repeats it, other seeds, the debugger, and the cases as pytest's tests."""

import shlex
import subprocess
import sys

import pytest

from tilebook.check import follow_up, selection
from tilebook.cli import sample
from tilebook.contract import catalog

pytest.importorskip("pypto")
WRONG = {"powers": "pypto.exp(block * 2.0)"}
RAISES = {"powers": "pypto.exp(block) + undefined"}


def python(*arguments, typed="", cwd=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], input=typed, cwd=cwd, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_a_failing_case_prints_the_command_that_repeats_it(command, own_sample):
    folder = own_sample("it's; wrong", file="kernel.py", **WRONG)
    _, rows, text = command("check", folder, "--run_mode", "emu", "--seed", 5, "--dtype", "bf16", "--json", "-")
    failed = rows[1]
    assert f"Again: {failed['repeat']}\n" in text
    status, (again,), _ = command(*shlex.split(failed["repeat"])[1:], "--json", "-")
    assert status == 1 and again == failed


@pytest.mark.parametrize("name", ["activation", "rms_norm", "paged_attention"])
def test_the_command_names_each_case_and_benchmark(name):
    folder = catalog.shipped_folder() / name
    operators = catalog.operators(folder)
    for one in selection.checks(operators, "sim", everything=True):
        words = shlex.split(follow_up.command(folder, one, "sim"))
        names = [word.removeprefix("--case=") for word in words if word.startswith("--case=")]
        dtype = next(word.removeprefix("--dtype=") for word in words if word.startswith("--dtype="))
        found = selection.checks(operators, "sim", names, "--all" in words, dtype=dtype)
        assert {(each.operator, each.case.name, each.dtype) for each in found} == {(one[0], one[1].name, one[2])}
        assert one.case.shape in [each.case.shape for each in found]


def test_a_seed_changes_the_inputs_and_the_upstream_gradients(capfd):
    def errors(*seed):
        sample.main(str(catalog.shipped_folder() / "softmax"), ["--shape=5x9", "--run_mode=emu", "--json=-", *seed])
        return capfd.readouterr().out

    assert errors("--seed=1") != errors() == errors("--seed=0")


@pytest.mark.parametrize("flags", [["--seed=-1"], ["--seed=4294967296"], ["--seed=x"], ["--pdb", "--json=-"]])
def test_a_bad_flag_is_refused(command, flags):
    assert command("check", "softmax", "--run_mode=emu", *flags)[0] == 2


@pytest.mark.parametrize(
    ("parts", "typed", "shown"),
    [(WRONG, "p got.shape, list(arguments)", "(torch.Size([37, 50]), ['x'])"), (RAISES, "p width + 1", "(Pdb) 51")],
    ids=["wrong values", "an error"],
)
def test_the_debugger_stops_at_the_failure(own_sample, parts, typed, shown):
    flags = ["--case=matrix", "--dtype=fp32", "--run_mode=emu", "--pdb"]
    status, text = python("-m", "tilebook", "check", own_sample("bad", **parts), *flags, typed=f"{typed}\nc\n")
    assert status == 1 and shown in text and "FAIL bad: 0 of 1" in text, text


def test_a_rows_note_names_its_kind(command, own_sample):
    folder = own_sample("spilling", space="spread_rows(rows, width, 16384)")
    status, _, text = command("check", folder, "--shape=2x40000", "--dtype=fp32")
    assert status == 0 and "PASS  warning: spills" in text, text


@pytest.fixture
def with_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return "-m", "pytest", "-p", "tilebook.pytest_plugin", "-p", "no:cacheprovider"


def test_pytest_collects_the_cases(own_sample, with_plugin):
    own_sample("right")
    parent = own_sample("wrong", **WRONG).parent
    flags = ["--tilebook", ".", "--tilebook-mode=emu", "--tilebook-seed=3", "-v", "-k", "not empty", "--pdb"]
    status, text = python(*with_plugin, *flags, cwd=parent, typed="p got.dim() + 40\n" + "c\n" * 4)
    assert status == 1 and "4 failed, 4 passed" in text and "right/spec.py::right-rank_3-fp32 PASSED" in text, text
    assert "Again: tilebook check ./wrong --case=matrix --dtype=fp32 --run_mode=emu --seed=3" in text
    assert "(Pdb) 42" in text


def test_the_plugin_costs_other_suites_nothing(own_sample, with_plugin):
    folder = own_sample("right")
    (folder / "test_it.py").write_text("import sys\ndef test_it(): assert not {'torch', 'pypto'} & set(sys.modules)\n")
    status, text = python(*with_plugin, cwd=folder)
    assert status == 0 and "1 passed" in text, text
