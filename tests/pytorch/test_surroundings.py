"""tilebook.ops beside a broken sample, and under `tilebook run`. Each needs a process of its own."""

import shutil
import subprocess
import sys

import pytest

from tilebook.contract import catalog, shipped

pytestmark = pytest.mark.usefixtures("cpu")

BESIDE_A_BROKEN_SAMPLE = """
import pathlib, sys, pytest, torch
from tilebook.contract import catalog
catalog.shipped_folder = lambda: pathlib.Path(sys.argv[1])
from tilebook import nn, ops
from tilebook.ops import *
from tilebook.errors import SetupError

assert silu(torch.zeros(1)) == 0
for use in rms_norm, nn.RMSNorm(2), lambda x: ops.Plan(rms_norm, x):
    with pytest.raises(SetupError, match="rms_norm did not load: SyntaxError"):
        use(torch.ones(2))
assert "did not load" in nn.swap_all(torch.nn.Sequential(torch.nn.RMSNorm(2))).left_alone["0"]
assert ops.load(sys.argv[2]).__name__ != "rms_norm"
"""
ON_THE_STAND_IN = """
import torch, torch_npu
from tilebook import ops
from tilebook.contract import catalog, shipped
from tilebook.contract.operator import as_tuple

for sample, names in shipped.SAMPLES.items():
    for name in names:
        function, operator = getattr(ops, name), catalog.shipped(sample, name)
        case = operator.cases[0]
        host, device = (operator.named(operator.arguments(case, case.dtypes[0], where)) for where in ("cpu", "npu"))
        wanted, got = ([*as_tuple(function(**named)), *map(named.get, operator.changes)] for named in (host, device))
        assert {out.device.type for out in got} == {"npu"}, name
        torch.testing.assert_close([out.cpu() for out in got], wanted, equal_nan=True)

x = torch.randn(3, 8, requires_grad=True)
there = x.detach().npu().requires_grad_()
ops.softmax(there)[:, 0].sum().backward()
torch.testing.assert_close(there.grad.cpu(), torch.autograd.grad(x.softmax(1)[:, 0].sum(), x)[0])
"""


def test_the_list_of_shipped_operators_is_right():
    for sample, names in shipped.SAMPLES.items():
        assert {operator.name for operator in catalog.operators(catalog.shipped_folder() / sample)} == set(names)


def test_a_broken_sample_stops_only_its_own_users(tmp_path):
    samples = shutil.copytree(catalog.shipped_folder(), tmp_path / "samples")
    copy = shutil.copytree(samples / "rms_norm", tmp_path / "rms_norm")
    (samples / "rms_norm" / "spec.py").write_text("def infer(")
    shutil.rmtree(samples / "rope")
    subprocess.run([sys.executable, "-c", BESIDE_A_BROKEN_SAMPLE, samples, copy], check=True, timeout=300)


def test_every_operator_runs_on_the_stand_in_npu(tmp_path):
    (script := tmp_path / "script.py").write_text(ON_THE_STAND_IN)
    subprocess.run([sys.executable, "-m", "tilebook", "run", script], check=True, timeout=300)
