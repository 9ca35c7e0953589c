"""A PASS needs a kernel, the file that was named, and every kind of tiling."""

import subprocess
import sys

import pytest
import torch

from scaled_sample import write_scaled
from tilebook.check import runner, selection
from tilebook.cli import sample
from tilebook.contract import catalog

pytestmark = pytest.mark.usefixtures("cpu")


def problem(folder):
    return runner.check(*selection.checks(catalog.operators(folder), "emu")[0], "emu", torch.device("cpu"))["problem"]


def test_the_sample_as_it_is_passes(own_sample):
    assert problem(own_sample("right")) is None


def test_a_launch_that_answers_with_pytorch_fails(own_sample):
    assert "ran no kernel" in problem(own_sample("no_kernel", before="return out.copy_(x.softmax(-1))"))
    assert "kernels switched off" in problem(own_sample("decoy", after="out.copy_(x.softmax(-1))"))


def test_a_fault_in_the_second_block_shows_on_a_small_input(own_sample):
    assert problem(own_sample("first_block", source_row="0")).startswith("with small blocks")


def test_a_fault_in_large_tilings_shows_on_a_small_input(own_sample):
    powers = "pypto.exp(block * (2.0 if tiling.merge > 4 else 1.0))"
    assert problem(own_sample("large", powers=powers)).startswith("with the tiling of the largest calls")


def test_the_named_file_is_the_one_that_runs(tmp_path, capsys):
    folder = write_scaled(tmp_path / "scaled")
    write_scaled(folder, "scaled_v2.py", launch="product(x, w, out)")
    done = subprocess.run(
        [sys.executable, "scaled_v2.py", "--run_mode=emu"], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, "Checking scaled_v2.py" in done.stdout) == (1, True), done.stderr
    assert sample.main(None, [f"--sample={folder / 'scaled_v2.py'}", "--run_mode=emu"]) == 1
    assert sample.main(None, [f"--sample={folder}", "--run_mode=emu"]) == 0
    assert "scaled.py, " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--set", "spread=100.0"], 0, "e-0"),
        (["--set", "power=3"], 1, "beyond"),
        (["--set", "dim=1"], 2, "has no such argument"),
        (["--set", "dim"], 2, "NAME=VALUE"),
        (["--shape", "1000000x1000000"], 2, "Give a smaller --shape"),
        (["--shape", "9999999999999x9999999999999"], 2, "Give a smaller --shape"),
        (["--shape", "x".join("1" * 99)], 2, "99 axes"),
        (["--keep-output", __file__], 2, "no writable folder"),
        (["--chip", "310P"], 2, "910B3"),
    ],
)
def test_flags(flags, status, said, tmp_path, capsys):
    try:
        got = sample.main(str(write_scaled(tmp_path / "scaled") / "scaled.py"), ["--run_mode=emu", *flags])
    except SystemExit as stop:
        got = stop.code
    assert (got, said in "".join(capsys.readouterr())) == (status, True)
