"""Machines to run commands on: this one without its Ascend settings, and a fake NPU box."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import warm_python

ROOT = Path(__file__).parents[1]
FAKE_BOX = Path(__file__).parent / "fake_box"
_SETTINGS = ("ASCEND_", "TILE_FWK_", "PTO_", "TILEBOOK_", "TRITON_", "TORCH_DEVICE_", "PYTHONPATH", "VIRTUAL_ENV")


def _result(status, out, err):
    return types.SimpleNamespace(returncode=status, stdout=out, stderr=err, text=out + err)


class Machine:
    """Runs commands in `folder`. Keyword arguments change the environment of one command, and None unsets."""

    def __init__(self, folder):
        self.folder = folder
        self.warm = False  # whether `python` may start with torch imported
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
        if "TILEBOOK_CACHE_DIR" in os.environ:  # the software chip takes a while to build
            self.env["TILEBOOK_CACHE_DIR"] = os.environ["TILEBOOK_CACHE_DIR"]
        self.env |= {"TILEBOOK_TILINGS": folder / "tilings.json", "ASCEND_PROCESS_LOG_PATH": folder / "log"}
        (folder / "tmp").mkdir(exist_ok=True)
        self.env["TMPDIR"] = folder / "tmp"

    def _env(self, changes):
        return {name: str(value) for name, value in (self.env | changes).items() if value is not None}

    def start(self, *command, **changes):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=self._env(changes), text=True, **streams)

    def run(self, *command, **changes):
        """The result's `text` is stdout and stderr together."""
        with self.start(*command, **changes) as process:
            out, err = process.communicate()
        return _result(process.returncode, out, err)

    def python(self, *arguments, **changes):
        if self.warm:
            return _result(*warm_python.run(list(map(str, arguments)), self.folder, self._env(changes)))
        return self.run(sys.executable, *arguments, **changes)

    def left_behind(self):
        return list((self.folder / "tmp").glob("tilebook-*"))

    def tilebook(self, *arguments, **changes):
        return self.python("-m", "tilebook", *arguments, **changes)

    def write(self, path, text=""):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def install(self, name, code="", version="1.0", entry_points=""):
        """Put a package ahead of those that are installed."""
        self.write(f"site/{name}/__init__.py", code)
        self.write(f"site/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        self.write(f"site/{name}-{version}.dist-info/entry_points.txt", entry_points)
        self.env["PYTHONPATH"] = self.folder / "site"

    def events(self):
        return [json.loads(line) for line in (self.folder / "events.jsonl").read_text().splitlines()]


@pytest.fixture
def host(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def box(host):
    return make_box(host)


def make_box(host):
    """Two fake chips, with CANN and pto-isa. See fake_box/."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("the fake torch_npu needs a torch with Python back ends, such as 2.13")
    host.write("cann/include/pto/common/pto_instr.hpp", "SaturationMode TSETFMATRIX")
    host.write("cann/toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-g++")
    host.write("cann/x86_64-linux/ascend_toolkit_install.info", "package_name=toolkit\nversion=9.0.0\n")
    host.warm = importlib.util.find_spec("torch_npu") is None  # torch would have loaded a real one
    host.env |= {
        "ASCEND_HOME_PATH": host.folder / "cann",
        "PYTHONPATH": f"{FAKE_BOX / 'chip'}{os.pathsep}{FAKE_BOX / 'packages'}",
        "PATH": f"{FAKE_BOX / 'bin'}{os.pathsep}{host.env['PATH']}",
        "FAKE_NPU_EVENTS": host.folder / "events.jsonl",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # keeps a real torch_npu out
    }
    return host


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project without its venv, under a name that a careless script would trip on."""
    copy = tmp_path / "it's a $copy"
    for folder in "common", "samples", "scripts":
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "README.md", "pyproject.toml", "requirements.txt", "set_env.sh", ".gitignore":
        shutil.copy(ROOT / file, copy)
    return copy
