"""What users copied from the first release keeps working. Never edit old_norm/ or imports.txt."""

import importlib
from pathlib import Path

import pytest
import torch

from tilebook import ops
from tilebook.check import runner, selection
from tilebook.contract import catalog

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize("line", (HERE / "imports.txt").read_text().splitlines(), ids=lambda line: line.split()[0])
def test_all_that_its_samples_and_examples_imported_is_there(line):
    module, *names = line.split()
    if "cuda" in module:
        pytest.importorskip("triton")
    found = importlib.__import__(module, fromlist=names)
    assert [name for name in names if not hasattr(found, name)] == []


def test_a_copy_passes_and_is_an_op_with_gradients():
    chosen = selection.checks(catalog.operators(HERE / "old_norm"), "sim")
    assert [runner.check(*one, "emu", torch.device("cpu"))["problem"] for one in chosen] == [None] * 4
    assert runner.check(*chosen[1], "sim", torch.device("cpu"))["problem"] is None
    x, weight = torch.tensor([[3.0, 4.0]]), torch.ones(2, requires_grad=True)
    with pytest.warns(match="no backward kernel"):
        ops.load(HERE / "old_norm")(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, x[0] / 12.5**0.5)


def test_the_second_releases_flat_files_are_found(tmp_path):
    files = ["old.py", "old_backward.py", "old_cuda.py", "old_backward_cuda.py"]
    (tmp_path / "spec.py").touch()
    (tmp_path / "rows_backward_cuda.py").touch()
    for file in files:
        (tmp_path / file).write_text("from .rows_backward_cuda import kernel\n\ndef launch(): ...\n")
    assert [catalog.kernel_file(tmp_path, cuda, back).name for cuda in (False, True) for back in (False, True)] == files
    assert [file.name for file in catalog.files_of(tmp_path)] == ["spec.py", *files, "rows_backward_cuda.py"]
