"""The g++ that the sim mode builds with."""

import errno
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tilebook.environment import builds
from tilebook.environment.folders import require_room
from tilebook.environment.supervisor import Supervisor
from tilebook.errors import SetupError

OLDEST_COMPILER = "8.1"


def require_compiler() -> str:
    compiler = shutil.which("g++")
    if compiler is None:
        raise SetupError(
            "The sim mode needs g++, and there is none on PATH. Install it (`apt-get install g++`, or "
            "`dnf install gcc-c++`), or use `--run_mode emu`, which compiles nothing."
        )
    return compiler


@functools.cache
def identity() -> str:
    """Differs for each compiler and each kind of CPU, whose features its macros tell."""
    command = [require_compiler(), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    return builds.digest(subprocess.run(command, capture_output=True).stdout)[:16]


def compile_source(
    supervisor: Supervisor, source: str, target: Path, flags: Sequence[str], language: str = "c++"
) -> str:
    """In the supervisor's folder, which `target` is in. Returns g++'s first complaint, if it fails."""
    (supervisor.folder / "source").write_text(source, encoding="utf-8")
    command = [require_compiler(), "-pipe", "-w", "-x", language, "source", *flags, "-o", target.name]
    with (supervisor.folder / "errors").open("w+", errors="replace") as errors:
        environment = os.environ | {"TMPDIR": str(supervisor.folder), "LC_ALL": "C"}
        supervisor.spawn(command, cwd=supervisor.folder, env=environment, stderr=errors)
        if (status := supervisor.wait()) == 0:
            return ""
        errors.seek(0)
        said = errors.read()
    if re.search("No space left|quota exceeded", said):  # g++ has removed what it wrote, so there is room again
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(supervisor.folder.parent))
    require_room(supervisor.folder, builds.VARIABLE)
    found = re.search(r"error: (.*)", said)
    return found[1][:300] if found else said[-300:] or f"g++ ended with status {status}"


def require_built(problem: str) -> None:
    if problem:
        raise SetupError(
            f"g++ could not build what the sim mode needs: {problem}\n"
            f"It needs g++ {OLDEST_COMPILER} or later. `--run_mode emu` needs no build."
        )
