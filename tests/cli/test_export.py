"""`tilebook export`: one file that stands alone, and gives the sample's own values."""

import ast
import builtins
import dataclasses
import importlib.util
import re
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


def assert_no_gradient_is_dropped(function, operator, said):
    named = operator.named(operator.arguments(operator.cases[0], operator.cases[0].dtypes[0]))
    for name in (name for name, value in named.items() if torch.is_tensor(value) and value.is_floating_point()):
        leaf = named[name].clone().requires_grad_()
        try:
            with private.intercept(emu.run_kernel):
                sum(out.sum() for out in as_tuple(function(**named | {name: leaf})) if out.requires_grad).backward()
        except NotImplementedError as error:
            assert "cannot give a gradient" in str(error)
            assert f"{operator.name} raises" in said or re.search(rf"raises if asked .*\b{name}\b", said)
        else:
            assert leaf.grad is not None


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
    for operator in catalog.select(sample):
        assert_no_gradient_is_dropped(getattr(module, operator.name), operator, said)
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


@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_a_tuned_tiling_stays_with_its_own_pass(suffix, command):
    """Both passes of softmax call their rule choose_tiling, with the same arguments."""
    rule = catalog.import_file(catalog.shipped_folder() / f"softmax/softmax{suffix}.py").choose_tiling
    tiling = dataclasses.replace(rule.by_rule(*(problem := (37, 50, torch.float32))), rows=9, tile_rows=3, merge=3)
    entry = {"chip": "A2A3", "basis": "modelled", "source": rule.source, "tiling": dataclasses.asdict(tiling)}
    store.save(rule.key(f"softmax{suffix}", problem) | entry)
    assert "1 tuned tilings" in command("export", "softmax", "--plain")[2]
    assert f"{int(not suffix)} tuned" in command("export", "softmax", "--plain", "--forward-only", "--force")[2]


def test_the_backward_comes_along_unless_left_out(tmp_path, command):
    folder = write_scaled(tmp_path / "scaled")
    assert command("export", folder)[0] == 0
    x, w = (torch.randn(8, 32, requires_grad=True) for _ in range(2))
    with private.intercept(emu.run_kernel):
        got = torch.autograd.grad(load_alone("scaled_pypto.py").scaled(x, w).sum(), (x, w))
    torch.testing.assert_close(got, (2 * x * w, x * x))
    with private.intercept(emu.run_kernel), pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(load_alone("scaled_pypto.py").scaled(x, w).sum(), x, create_graph=True)

    assert "raises if it is asked for a gradient" in command("export", folder, "--forward-only", "--force")[2]
    assert "launch_keeping" not in Path("scaled_pypto.py").read_text()
    with private.intercept(emu.run_kernel):
        y = x + load_alone("scaled_pypto.py").scaled(x, w)
    with pytest.raises(NotImplementedError, match="--forward-only"):
        y.sum().backward()


def test_the_plain_kernel_can_go_alone(command):
    for flags in [], ["--plain"]:
        assert command("export", "rms_norm", "--forward-only", "-o", f"with_{len(flags)}.py", *flags)[0] == 0
    whole, plain = (Path(f"with_{count}.py").read_text() for count in range(2))
    assert plain.count("pypto.frontend.jit") == 1 < whole.count("pypto.frontend.jit")
    assert len(plain) < len(whole) / 2


@pytest.mark.parametrize(
    ("filed", "cores"),
    [
        ({"chip": "Ascend910B4-1", "basis": "measured"}, 40),
        ({"chip": "Ascend910_9362", "basis": "measured", "cube_cores": 20}, 40),
        ({"chip": "A2A3-40", "basis": "modelled"}, 40),
        ({"chip": "Ascend910B2C", "basis": "measured"}, 48),
    ],
)
def test_the_file_is_for_the_chip_that_was_tuned_on(filed, cores, own_sample, command, monkeypatch):
    monkeypatch.delenv("TILEBOOK_CHIP", raising=False)
    folder = own_sample("tuned")
    rule, problem = catalog.import_file(folder / "tuned.py").choose_tiling, (37, 50, torch.float32)
    tiling = dataclasses.asdict(rule.by_rule(*problem))
    store.save(rule.key("tuned", problem) | {"source": rule.source, "tiling": tiling} | filed)
    assert "1 tuned tilings" in command("export", folder)[2]
    assert cores == load_alone("tuned_pypto.py").VECTOR_CORES


def test_nothing_is_overwritten_unasked(own_sample, command):
    folder = own_sample("kept")
    Path("kept_pypto.py").write_text("mine")
    assert command("export", folder)[0] == 2
    assert command("export", folder, "-o", folder / "kept.py", "--force")[0] == 2
    assert Path("kept_pypto.py").read_text() == "mine"


def test_a_file_that_would_not_work_is_not_written(own_sample, command):
    status, _, said = command("export", own_sample("wrong", powers="pypto.exp(block * 2.0)"))
    assert (status, "fails the case matrix" in said, list(Path().iterdir())) == (1, True, [])
