"""Builds the numeric half of PyPTO's interpreter, which its wheel ships as source, once for each user."""

import functools
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tilebook.environment.folders import cache_folder
from tilebook.environment.imports import release
from tilebook.errors import SetupError


def library_path(torch_version: str, pypto_version: str) -> Path:
    key = re.sub(r"[^\w.+-]", "_", f"torch-{torch_version}-pypto-{pypto_version}-{platform.machine()}")
    return cache_folder() / "interpreter" / key / "libtile_fwk_calculator.so"


def require_compiler() -> str:
    compiler = shutil.which("g++")
    if compiler is None:
        raise SetupError(
            "The sim mode needs g++, and there is none on PATH. Install it (`apt-get install g++`, or "
            "`dnf install gcc-c++`), or use `--run_mode emu`, which compiles nothing."
        )
    return compiler


def language(torch_version: str) -> tuple[str, str]:
    """The C++ standard that this torch's headers demand, and the oldest g++ that has it."""
    return ("c++20", "11.1") if release(torch_version) >= (2, 14) else ("c++17", "9.4")


@functools.cache
def library() -> Path:
    """The built library. It appears by a rename, under a lock, so a killed or rival build leaves no half of one."""
    import filelock
    import torch

    from tilebook.ascend import private

    path = library_path(torch.__version__, private.version())
    if _is_whole(path):
        return path
    compiler = require_compiler()
    print(f"Building PyPTO's interpreter into {path.parent} (once; about a minute) ...", file=sys.stderr, flush=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not _is_whole(path):
                for abandoned in path.parent.glob("build-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                with tempfile.TemporaryDirectory(prefix="build-", dir=path.parent) as folder:
                    built = Path(folder, path.name)
                    _compile(compiler, private.library_folder(), built)
                    path.with_suffix(".size").write_text(str(built.stat().st_size))
                    built.replace(path)
    except OSError as error:
        raise SetupError(f"Cannot write the cache: {error}. Set TILEBOOK_CACHE_DIR to a writable folder.") from None
    return path


def _is_whole(path: Path) -> bool:
    """Loading a cut-off library is a bus error, so its size is kept beside it."""
    try:
        return path.with_suffix(".size").read_text() == str(path.stat().st_size)
    except (OSError, ValueError):
        return False


def _compile(compiler: str, pypto_lib: Path, target: Path) -> None:
    import torch

    torch_root, source = Path(torch.__file__).parent, pypto_lib / "calculator"
    standard, oldest = language(torch.__version__)
    # -O0 builds soonest and costs little at run time, since the arithmetic happens inside libtorch.
    command = [compiler, f"-std={standard}", "-O0", "-s", "-w", "-shared", "-fPIC", "-D__DEVICE__", "-o", str(target)]
    command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    for include in torch_root / "include", torch_root / "include/torch/csrc/api/include", source / "include":
        command += ["-isystem", str(include)]
    command += map(str, sorted(source.glob("src/*.cpp")))
    command += [f"-L{pypto_lib}", f"-L{torch_root / 'lib'}", "-Wl,--no-as-needed", "-lc_sec", "-ltorch_cpu", "-lc10"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-500:])
        raise SetupError(
            f"g++ could not build PyPTO's interpreter against torch {torch.__version__}: {cause}\n"
            f"It needs g++ {oldest} or later and 3 GB of memory. `--run_mode emu` needs no build."
        )
