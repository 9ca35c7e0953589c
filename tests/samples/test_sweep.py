"""A slice of scripts/sweep.py: one small random trial for each operator, as device code."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("pypto")

from tilebook.contract import catalog

sweep = runpy.run_path(str(Path(__file__).parents[2] / "scripts/sweep.py"))
OPERATORS = [op.name for folder in catalog.samples_in(catalog.shipped_folder()) for op in catalog.operators(folder)]


@pytest.mark.parametrize("name", OPERATORS)
def test_a_random_trial_passes_as_device_code(name, capsys):
    assert sweep["main"]([name, "--count", "1", "--seed", "1", "--elements", "200000"]) == 0, capsys.readouterr().out


def test_a_wrong_kernel_fails_it_and_the_command_that_is_printed_repeats_the_trial(own_sample, capsys):
    folder = own_sample("mine")
    (kernel := folder / f"{folder.name}.py").write_text(kernel.read_text().replace("pypto.exp(", "pypto.abs("))
    assert sweep["main"]([str(folder), "--count", "2", "--seed", "7", "--run_mode", "emu", "--elements", "9999"]) == 1
    lines = capsys.readouterr().out.splitlines()
    again = [line for line in lines if line.startswith("Again: ")][-1]
    assert sweep["main"](again.split()[3:]) == 1
    assert capsys.readouterr().out.splitlines()[0] in lines
