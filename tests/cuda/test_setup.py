"""The CUDA path needs no PyPTO, and says what it does need."""

import os
import subprocess
import sys

import pytest
import torch

from tilebook.contract import catalog
from tilebook.errors import SetupError

SOFTMAX = str(catalog.shipped_folder() / "softmax" / "softmax_cuda.py")


def python_without(modules, tmp_path, *arguments):
    for name in modules:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(\"No module named '{name}'\", name='{name}')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


CHECK_EVERY_OPERATOR = """
import torch
from tilebook import ops
from tilebook.check.verify import verify
from tilebook.runtime import cuda as backend
from tilebook.spec import Case

for name in "silu", "gelu", "swiglu", "geglu", "softmax", "linspace", "prelu", "rms_norm", "ffn":
    operator = getattr(ops, name).operator
    arguments = operator.arguments(Case("small", (8, 24, 9)), torch.bfloat16, backend.device())
    print(verify(operator, arguments, "cuda").problem or "PASS")
"""


def test_every_operator_passes_without_pypto(cuda, tmp_path):
    done = python_without(["pypto", "platformdirs"], tmp_path, "-c", CHECK_EVERY_OPERATOR)
    assert done.stdout.split() == ["PASS"] * 9, done.stdout + done.stderr


def test_a_sample_runs_as_a_script_without_pypto(cuda, tmp_path):
    done = python_without(["pypto", "platformdirs"], tmp_path, SOFTMAX, "masked")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASS" in done.stdout
    assert ("interpreter" in done.stdout) == (cuda.device.type == "cpu")


@pytest.mark.parametrize("command", [[SOFTMAX], ["-m", "tilebook", "check", "softmax", "--run_mode", "cuda"]])
def test_missing_triton_is_one_message(tmp_path, command):
    done = python_without(["triton"], tmp_path, *command)
    assert done.returncode == 2
    assert "pip install" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def backend(cuda, monkeypatch):
    from tilebook.runtime import cuda as backend

    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    return backend


def test_the_device_follows_the_variable(backend, monkeypatch):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "1")
    assert backend.device() == torch.device("cuda", 1)
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "2")
    with pytest.raises(SetupError, match="Use 0 to 1"):
        backend.device()


def test_no_gpu_names_the_interpreter(backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SetupError, match="TRITON_INTERPRET=1"):
        backend.device()


def test_cpu_tensors_are_refused_outside_the_interpreter(cuda, backend):
    with pytest.raises(SetupError, match="takes CUDA tensors"):
        cuda.run("silu", torch.ones(3))
