"""What every test shares: no user's stored tilings, and property tests that draw the same inputs on every run."""

import functools
import importlib.util
import json
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from machines import box, checkout, host  # noqa: F401 (fixtures)
from own_sample import write_sample
from tilebook import cli
from tilebook.ascend import compiles

# With no GPU, the Triton kernels run under its interpreter. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def tilings_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEBOOK_TILINGS", str(tmp_path / "tilings.json"))
    return tmp_path / "tilings.json"


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs `tilebook ...` in an empty folder. Gives its exit status, the JSON rows on stdout, and all the text."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run(*arguments):
        capfd.readouterr()
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        return status, json.loads(out) if out.startswith("[") else None, out + err

    return run


@pytest.fixture
def own_sample(tmp_path):
    """A user's sample, a softmax of rows unless parts of it are replaced. See own_sample.py."""
    return functools.partial(write_sample, tmp_path / "samples")


def require(device_type):
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if device_type == "cpu" and not importlib.util.find_spec("pypto"):
        pytest.skip("CPU tensors run the PyPTO kernel, and pypto is not installed")
    return torch.empty(0, device=device_type).device


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A test that takes this runs the PyPTO kernels in emu, and the Triton kernels too where there is a GPU."""
    return require(request.param)


@pytest.fixture
def cpu():
    return require("cpu")


@pytest.fixture
def gpu():
    return require("cuda")


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Or one test's sizes would count towards another's `recompile` warning."""
    compiles.ON_HOST.clear()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
