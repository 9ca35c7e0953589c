"""The build of PyPTO's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("pypto")

from tilebook.ascend import interpreter
from tilebook.errors import SetupError

FAKE_COMPILER = """#!/bin/sh
while [ "$1" != -o ]; do shift; done
echo started >> "$TILEBOOK_CACHE_DIR/builds"
printf half > "$2"
[ -n "$KILL_THE_BUILDER" ] && kill -9 $PPID && exit 1
sleep 2
printf whole > "$2"
"""


def test_the_interpreter_is_built_once_whoever_is_killed_or_races(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(FAKE_COMPILER)
    compiler.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TILEBOOK_CACHE_DIR": str(tmp_path)}
    build = [sys.executable, "-c", "from tilebook.ascend import interpreter; print(interpreter.library().read_text())"]

    killed = subprocess.run(build, env=env | {"KILL_THE_BUILDER": "1"}, capture_output=True, text=True)
    assert killed.returncode == -9 and "Building PyPTO's interpreter" in killed.stderr
    rivals = [subprocess.Popen(build, env=env, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [rival.communicate()[0] for rival in rivals] == ["whole\n"] * 2
    assert (tmp_path / "builds").read_text().count("started") == 2
    (library,) = tmp_path.glob("interpreter/*/**/*.so")
    assert torch.__version__ in library.parent.name and "pypto-0.2.0" in library.parent.name

    library.write_text("cut")
    assert not interpreter._is_whole(library)


def test_a_cache_that_cannot_be_written_is_one_message(tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEBOOK_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(SetupError, match="Set TILEBOOK_CACHE_DIR"):
        interpreter.library.__wrapped__()
    assert capfd.readouterr() == ("", "")
