"""set_env.sh, sourced in real shells. pip gets no index, so nothing here downloads."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
REPORT = """
echo "status $?"
"$THIS_PYTHON" -c 'import json, os, sys; print(json.dumps({k: v for k, v in os.environ.items() if k in sys.argv}))' \\
    PATH PWD LD_LIBRARY_PATH ASCEND_HOME_PATH TILE_FWK_DEVICE_ID VIRTUAL_ENV PYTHONPATH PYPTO_HOME
"""
CANN_SCRIPT = """
home=$(dirname "${BASH_SOURCE[0]}")/latest
export LD_LIBRARY_PATH=$home/lib64:$LD_LIBRARY_PATH ASCEND_HOME_PATH=$home PATH=$PATH:$home/bin
cd /
"""


@pytest.fixture(params=["bash", "zsh"])
def shell(request):
    return shutil.which(request.param) or pytest.skip(f"{request.param} is not installed")


@pytest.fixture(autouse=True)
def offline(host):
    if list(Path("/usr/local/Ascend").glob("*/set_env.sh")):
        pytest.skip("set_env.sh would load this machine's real CANN")
    host.env = {name: value for name, value in host.env.items() if not name.startswith(("PIP_", "LD_LIBRARY_PATH"))}
    host.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "PIP_NO_BUILD_ISOLATION": 0}  # 0 turns it off
    host.env |= {"HOME": host.folder / "home", "PATH": f"{BIN}:{os.environ['PATH']}", "THIS_PYTHON": sys.executable}


def source(host, root=ROOT, shell="bash", script='source "$1"', **changes):
    """The result has the script's `status`, and the `env` of the shell, which must have lived to report it."""
    done = host.run(shutil.which(shell), "-c", f"set -u\n{script}{REPORT}", "shell", root / "set_env.sh", **changes)
    *_, status, env = done.stdout.splitlines()
    done.status, done.env = int(status.removeprefix("status ")), json.loads(env)
    return done


def tools(host, *names):
    """A PATH that has only these programs and the few that the scripts need."""
    (folder := host.folder / "tools").mkdir()
    for name in ("bash", "dirname", "realpath", "mkdir", *names):
        (folder / name).symlink_to(shutil.which(name))
    return folder


def python_without_packages(host):
    host.python("-m", "venv", "--without-pip", "bare")
    return host.folder / "bare/bin/python3"


def test_a_ready_python_is_used_quietly_and_the_shell_is_left_clean(host, shell):
    state = "set +o; typeset -f | grep _tilebook; pwd"
    script = f'before=$({state}); source "$1" && source "$1" && [[ $before == "$({state})" && -z ${{root:-}} ]]'
    done = source(host, shell=shell, script=script)
    assert (done.status, done.stderr) == (0, "")
    assert done.env["TILE_FWK_DEVICE_ID"] == "0"
    assert done.env["PATH"] == host.env["PATH"]
    assert not done.env.keys() & {"ASCEND_HOME_PATH", "PYTHONPATH", "PYPTO_HOME"}


def test_cann_is_loaded_once(host, shell):
    script = host.write("home/Ascend/ascend-toolkit/set_env.sh", CANN_SCRIPT)
    (home := script.parent / "latest").mkdir()
    done = source(host, shell=shell, script='source "$1" && source "$1"')
    assert done.status == 0
    assert done.env["ASCEND_HOME_PATH"] == str(home)
    assert done.env["LD_LIBRARY_PATH"] == f"{home}/lib64:"
    assert done.env["PATH"].count(f"{home}/bin") == 1
    assert done.env["PWD"] == str(host.folder)


def test_a_home_that_cannot_be_written_is_replaced(host):
    assert source(host, HOME=host.write("file")).env["PYPTO_HOME"] == str(ROOT / ".cache/pypto")


def test_the_cann_that_the_user_named_wins(host):
    host.write("home/Ascend/cann/set_env.sh", "export ASCEND_HOME_PATH=/")
    (home := host.write("my cann/set_env.sh", CANN_SCRIPT).parent / "latest").mkdir()
    done = source(host, ASCEND_HOME_PATH=home, TILE_FWK_DEVICE_ID=3)
    assert done.env["TILE_FWK_DEVICE_ID"] == "3"
    assert (done.env["ASCEND_HOME_PATH"], done.env["LD_LIBRARY_PATH"]) == (str(home), f"{home}/lib64:")


def test_a_cann_script_that_exits_does_not_close_the_shell(host, shell):
    script = host.write("home/Ascend/cann/set_env.sh", "exit 1")
    done = source(host, shell=shell)
    assert done.status == 2
    assert f"{script} did not set ASCEND_HOME_PATH" in done.stderr


def test_running_it_says_to_source_it(host, shell):
    done = host.run(shell, ROOT / "set_env.sh")
    assert done.returncode == 2
    assert "source it" in done.stderr


def test_an_unsupported_python_is_named(host, shell, checkout):
    host.write("old/python3", '#!/bin/sh\n[ "$1" = --version ] && echo Python 3.8.18').chmod(0o755)
    done = source(host, checkout, shell, PATH=f"{host.folder}/old:{tools(host)}")
    assert done.status == 2
    assert "python3 is Python 3.8.18" in done.stderr
    assert "TILEBOOK_PYTHON" in done.stderr
    assert not (checkout / ".venv").exists()


def test_a_missing_compiler_is_named(host):
    path = f"{BIN}:{tools(host)}"
    done = source(host, PATH=path)
    assert done.status == 0
    assert "apt-get install g++" in done.stderr
    tests = host.run(ROOT / "scripts/test.sh", PATH=path)
    assert tests.returncode == 2
    assert "apt-get install g++" in tests.stderr


def test_a_fresh_venv_pins_torch_and_a_failed_install_is_reported(host, checkout):
    done = source(host, checkout, TILEBOOK_PYTHON=python_without_packages(host))
    assert done.status == 2
    assert "installing torch==2.13.0 -e ." in done.stderr
    assert "source set_env.sh again" in done.stderr
    assert "VIRTUAL_ENV" not in done.env


def test_a_torch_that_is_there_is_borrowed_and_not_replaced(host, checkout):
    """The current Python has every package but this checkout's tilebook, and CANN has a PyPTO of its own."""
    host.write("home/Ascend/cann/set_env.sh", f"export ASCEND_HOME_PATH='{host.folder}/cann'")
    own = host.write("cann/python/site-packages/pypto/__init__.py")
    host.write("cann/python/site-packages/pypto-0.2.1.dist-info/METADATA", "Name: pypto\nVersion: 0.2.1\n")
    script = """source "$1" && source "$1" && python3 -c '
import importlib.util as u; print(*(u.find_spec(n).origin for n in ("torch", "tilebook", "pypto")), sep="\\n")'"""
    done = source(host, checkout, script=script)
    assert done.status == 0, done.text
    assert done.stdout.splitlines()[:3] == [torch.__file__, str(checkout / "common/tilebook/__init__.py"), str(own)]
    assert done.env["PYTHONPATH"] == str(own.parents[1])
    assert done.stderr.count("set_env.sh: installing") == 1
    assert done.env["VIRTUAL_ENV"] == str(checkout / ".venv")
    assert done.env["PATH"] == f"{checkout}/.venv/bin:{host.env['PATH']}"
    assert not [*checkout.glob(".venv/lib/*/site-packages/torch*"), *checkout.glob(".venv/lib/*/site-packages/pypto*")]
    assert source(host, checkout, script='source "$1" && deactivate').env["PATH"] == host.env["PATH"]

    host.write("site/torch_npu-2.8.0.dist-info/METADATA", "Name: torch_npu\nVersion: 2.8.0\n")
    later = python_without_packages(host)
    host.write(f"bare/lib/python{sysconfig.get_python_version()}/site-packages/x.pth", f"{host.folder}/site")
    assert "does not use the torch_npu 2.8.0" in source(host, checkout, TILEBOOK_PYTHON=later).stderr


def test_a_torch_that_is_too_old_is_left_alone(host, checkout):
    host.install("torch", version="2.1.0")
    done = source(host, checkout)
    assert done.status == 2
    assert "has torch 2.1.0, and tilebook needs 2.6 or later" in done.stderr
    assert not (checkout / ".venv").exists()


def test_a_broken_venv_is_left_alone(host, checkout):
    precious = host.write(checkout / ".venv/notes.txt", "mine")
    done = source(host, checkout)
    assert done.status == 2
    assert "is not a working venv" in done.stderr
    assert list(precious.parent.iterdir()) == [precious]


def test_an_unknown_extra_is_named(host):
    done = source(host, TILEBOOK_EXTRAS="cuda,gpu")
    assert done.status == 2
    assert "TILEBOOK_EXTRAS names gpu, but the extras are npu, cuda" in done.stderr


def test_run_all_works_from_any_folder_and_passes_its_arguments_on(host):
    (link := host.folder / "run all").symlink_to(ROOT / "scripts/run_all.sh")
    done = host.run(link, "softmax", "--list")
    assert done.returncode == 0 and "masked" in done.stdout, done.text
    assert host.run(link, "--run_mode", "tpu").returncode == 2
