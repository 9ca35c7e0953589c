"""`tilebook doctor` on sound and broken machines, and the same fixes from the other commands."""

import platform
import re
import sys

import pytest
import torch

from tilebook.cli.doctor import probes
from tilebook.environment import imports
from tilebook.errors import SetupError

AUTOLOAD = "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"


def line(done, name):
    return re.search(rf"^\S+ +{re.escape(name)}  .*", done.stdout, re.MULTILINE)[0]


def readiness(done):
    return dict(re.findall(r"^(npu|sim|emu|cuda) +(ready|not ready)", done.stdout, re.MULTILINE))


def test_help_loads_nothing_heavy(host):
    done = host.python("-X", "importtime", "-m", "tilebook", "--help")
    assert done.returncode == 0
    assert "doctor" in done.stdout
    assert not re.findall(r"\| +(torch|pypto|rich|triton|matplotlib|numpy)$", done.stderr, re.MULTILINE)


def test_a_reader_that_leaves_early_causes_no_traceback(host):
    host.install("torch")
    assert host.run("bash", "-c", '"$0" -m tilebook doctor | head -1', sys.executable, PYTHONUNBUFFERED=1).stderr == ""


def test_a_host_with_no_home_is_ready_for_sim_and_damaged_tilings_are_named(host):
    host.write("tilings.json", "{")
    rough = {"HOME": host.write("file"), "ASCEND_PROCESS_LOG_PATH": None, "TILEBOOK_CACHE_DIR": host.folder}
    done = host.tilebook("doctor", "--run_mode", "sim", **rough)
    assert done.returncode == 0, done.text
    assert readiness(done).items() >= {"npu": "not ready", "sim": "ready", "emu": "ready"}.items()
    assert torch.__version__ in line(done, "torch")
    assert str(imports.location("pypto")) in line(done, "pypto")
    assert line(done, "CANN").startswith("note")
    assert re.match("FIX.* is damaged", line(done, "tilings"))


def test_a_box_is_ready_for_npu(box):
    done = box.tilebook("doctor", TILE_FWK_DEVICE_ID=1)
    assert done.returncode == 0, done.text
    assert "The npu mode, the default here, is ready" in done.stdout
    assert "Ascend910B3, device 1 of 2" in line(done, "NPU")
    assert "9.0.0" in line(done, "CANN")
    assert "FIX" not in done.stdout


def test_cann_without_its_libraries(host):
    script = host.write("my cann/set_env.sh")
    host.env["ASCEND_HOME_PATH"] = script.parent
    host.env.pop("LD_LIBRARY_PATH", None)
    doctor = host.tilebook("doctor")
    assert line(doctor, "pypto").startswith("FIX")
    host.warm = True
    for done in doctor, host.tilebook("check"):
        assert done.returncode == 2
        assert "libc_sec.so" in done.text
        assert f"source '{script}'" in done.text
        assert "unset ASCEND_HOME_PATH" in done.text
        assert "Traceback" not in done.text


def test_torch_npu_that_breaks_import_torch(host):
    failure = "raise ImportError('libhccl.so: cannot open shared object file')"
    host.install("torch_npu", failure, torch.__version__.partition("+")[0], AUTOLOAD)
    doctor = host.tilebook("doctor")
    assert str(imports.location("pypto")) in line(doctor, "pypto")
    for done in doctor, host.tilebook("check"):
        assert done.returncode == 2
        assert "libhccl.so" in done.text
        assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in done.text
        assert "Traceback" not in done.text


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import os; os.kill(os.getpid(), 11)", "crashed Python (Segmentation fault)"),
        ("raise OSError('libtorch.so: file too short')", "file too short. Run `pip check`"),
        ("raise ModuleNotFoundError('gone', name='torch')", "torch is not installed"),
        ("Tensor, __version__ = object, '2.1.0'", "needs 2.6 or later"),
        ("", "which is not PyTorch"),
    ],
)
def test_the_rest_is_still_shown_when_torch_is_broken(host, code, expected):
    host.install("torch", code)
    done = host.tilebook("doctor")
    assert done.returncode == 2
    assert expected in line(done, "torch")
    assert line(done, "g++").startswith("ok")
    assert set(readiness(done).values()) == {"not ready"}


def test_the_unrelated_pypto_is_named_and_does_not_stop_cuda(host):
    host.install("pypto", "raise ImportError('no module named pypto_core')")
    done = host.tilebook("doctor", "--run_mode", "cuda", TRITON_INTERPRET=1)
    assert re.match(r"note .*site/pypto, which is not CANN's PyPTO.*pip install pypto==0.2.0", line(done, "pypto"))
    assert readiness(done)["emu"] == "not ready"
    assert done.returncode == (0 if imports.location("triton") else 2)


def test_the_copy_of_pypto_in_cann_is_pointed_out(host):
    host.install("torch", "Tensor, __version__ = object, '2.8.0'")
    host.install("pypto", "from . import frontend", "0.2.1")
    host.write("site/pypto/frontend/__init__.py", "def jit(func=None, new_ir=True): ...")
    found = line(host.tilebook("doctor", ASCEND_HOME_PATH=host.folder), "pypto")
    assert f"0.2.1, {host.folder}/site/pypto; this is CANN's own copy" in found
    assert "new_ir" in found


@pytest.mark.parametrize(
    ("target", "name", "value", "expected"),
    [
        (sys, "platform", "linux", "pypto is not installed in .* `pip install pypto==0.2.0`"),
        (sys, "version_info", (3, 13, 0), "no wheel for Python 3.13. Install tilebook in Python 3.10, 3.11 or 3.12"),
        (platform, "machine", lambda: "riscv64", "x86_64 and aarch64 only"),
    ],
)
def test_why_there_is_no_pypto(monkeypatch, target, name, value, expected):
    with monkeypatch.context() as patch:
        patch.setattr(imports, "location", lambda _: None)
        patch.setattr(target, name, value)
        imports.import_torch()
        with pytest.raises(SetupError, match=expected):
            imports.import_pypto()


def test_a_missing_or_old_compiler(host, monkeypatch):
    monkeypatch.setenv("PATH", str(host.folder))
    with pytest.raises(SetupError, match="apt-get install g"):
        probes.compiler()
    host.write("g++", "#!/bin/sh\necho 7.3.0").chmod(0o755)
    with pytest.raises(SetupError, match=r"version 7.3.0.*needs 8.1 or later"):
        probes.compiler()


def test_a_cache_that_cannot_be_written(host, monkeypatch):
    monkeypatch.setenv("TILEBOOK_CACHE_DIR", str(host.write("file") / "cache"))
    with pytest.raises(SetupError, match="Set TILEBOOK_CACHE_DIR"):
        probes.cache()
