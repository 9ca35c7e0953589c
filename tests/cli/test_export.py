"""`tilebook export`: one file that stands alone, and gives the sample's own values."""

import ast
import builtins
import dataclasses
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scaled_sample import write_scaled
from tilebook import emu
from tilebook.ascend import private
from tilebook.check import selection
from tilebook.check.verify import same_bits
from tilebook.contract import catalog
from tilebook.contract.operator import as_tuple
from tilebook.runtime import call
from tilebook.tiling import choice, store

pytestmark = pytest.mark.usefixtures("cpu")
SAMPLES = [folder.name for folder in catalog.samples_in(catalog.shipped_folder())]


def load_alone(path):
    """Imports the file where it can import nothing but torch, pypto and Python's own library."""

    def only_allowed(name, *args, **kwargs):
        assert name.partition(".")[0] in {"torch", "pypto", *sys.stdlib_module_names}, name
        return builtins.__import__(name, *args, **kwargs)

    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(path).resolve())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__builtins__ = vars(builtins) | {"__import__": only_allowed}
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_sample_leaves_home_with_the_same_values(sample, command):
    status, _, said = command("export", sample)
    assert status == 0, said
    module, text = load_alone(f"{sample}_pypto.py"), Path(f"{sample}_pypto.py").read_text()
    for operator, case, dtype in selection.checks(catalog.select(sample), "emu"):
        ours, theirs = (operator.arguments(case, dtype) for _ in range(2))
        with private.intercept(emu.run_kernel):
            got = as_tuple(getattr(module, operator.name)(**operator.named(theirs)))
        wanted = as_tuple(call.call(operator, ours, "emu"))
        pairs = [*zip(got, wanted, strict=True), *((ours[i], theirs[i]) for i in operator.changed_places)]
        assert all(same_bits(*pair) for pair in pairs), case
    assert "Space" not in {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F", f"{sample}_pypto.py"]
    assert (done := subprocess.run(lint, capture_output=True, text=True)).returncode == 0, done.stdout


def test_tuned_tilings_come_along(own_sample, command):
    folder = own_sample("tuned")
    rule, problem = catalog.import_file(folder / "tuned.py").choose_tiling, (37, 50, torch.float32)
    tiling = dataclasses.replace(rule.by_rule(*problem), rows=9, tile_rows=3, merge=3)
    entry = {"chip": "A2A3", "basis": "modelled", "source": rule.source, "tiling": dataclasses.asdict(tiling)}
    store.save(rule.key("tuned", problem) | entry)
    assert "1 tuned tilings" in command("export", folder)[2]
    exported = load_alone("tuned_pypto.py").choose_tiling
    for rows in 1, 32, 33, 64, 65, 10_000:
        with choice.launching("tuned"):
            assert vars(exported(rows, 50, torch.float32)) == vars(rule(rows, 50, torch.float32))
    assert vars(exported(*problem)) == vars(tiling)
    assert "0 tuned tilings" in command("export", folder, "--chip", "910B3", "--force")[2]
    assert load_alone("tuned_pypto.py").VECTOR_CORES == 40


def test_the_backward_comes_along_unless_left_out(tmp_path, command):
    folder = write_scaled(tmp_path / "scaled")
    assert command("export", folder)[0] == 0
    x, w = (torch.randn(8, 32, requires_grad=True) for _ in range(2))
    with private.intercept(emu.run_kernel):
        got = torch.autograd.grad(load_alone("scaled_pypto.py").scaled(x, w).sum(), (x, w))
    torch.testing.assert_close(got, (2 * x * w, x * x))
    assert "backward" not in command("export", folder, "--forward-only", "-o", "-")[2]


def test_nothing_is_overwritten_unasked(own_sample, command):
    folder = own_sample("kept")
    Path("kept_pypto.py").write_text("mine")
    assert command("export", folder)[0] == 2
    assert command("export", folder, "-o", folder / "kept.py", "--force")[0] == 2
    assert Path("kept_pypto.py").read_text() == "mine"


def test_a_file_that_would_not_work_is_not_written(own_sample, command):
    status, _, said = command("export", own_sample("wrong", powers="pypto.exp(block * 2.0)"))
    assert (status, "fails the case matrix" in said, list(Path().iterdir())) == (1, True, [])
