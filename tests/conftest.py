"""What every test shares: no user's stored tilings, and property tests that draw the same inputs on every run."""

import json
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from tilebook import cli
from tilebook.core import catalog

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
def copy_sample(tmp_path):
    """`cp -r` of a sample, with pieces of its kernel file replaced."""

    def copy(sample, name, *edits):
        folder = tmp_path / "samples" / name
        shutil.copytree(catalog.shipped_folder() / sample, folder, ignore=shutil.ignore_patterns("__pycache__"))
        kernel = folder / f"{sample}.py"
        for old, new in edits:
            assert old in kernel.read_text()
            kernel.write_text(kernel.read_text().replace(old, new))
        return folder

    return copy
