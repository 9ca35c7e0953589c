"""PyPTO's interpreter. Its wheel ships the numeric half as source, which is built here once for each user."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tilebook.ascend.devicecode import Instruction
from tilebook.ascend.scratch import Scratch
from tilebook.environment.folders import cache_folder
from tilebook.environment.imports import release
from tilebook.errors import SetupError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of malloc.h
_ROUNDING = "none", "rint", "round", "floor", "ceil", "trunc", "odd"  # a cast's modes, by number

# Goes before the interpreter's source. Its top-k and its sorts each break ties in their own way, so that the graphs
# before and after tiling would disagree. With this, all keep equal elements in their first order.
_STABLE_TIES = """
#include <torch/torch.h>
namespace torch {
inline void stable_topk_out(Tensor &values, Tensor &indices, const Tensor &x, int64_t k, int64_t axis, bool largest) {
    auto [sorted, order] = x.sort(/*stable=*/true, axis, largest);
    values.copy_(sorted.narrow(axis, 0, k));
    indices.copy_(order.narrow(axis, 0, k));
}
}
#define topk_out stable_topk_out
#define sort(axis, descending) sort(/*stable=*/true, axis, descending)
"""


def library_path(torch_version: str, pypto_version: str) -> Path:
    key = re.sub(r"[^\w.+-]", "_", f"torch-{torch_version}-pypto-{pypto_version}-{platform.machine()}-stable")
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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not _is_whole(path):
                print(f"Building PyPTO's interpreter into {path.parent} (once; about a minute) ...", file=sys.stderr)
                with contextlib.closing(Scratch(path.parent)) as scratch:
                    built = scratch.folder / path.name
                    _compile(compiler, private.library_folder(), built, scratch)
                    path.with_suffix(".size").write_text(str(built.stat().st_size))
                    built.replace(path)
    except OSError as error:
        raise SetupError(
            f"The sim mode builds PyPTO's interpreter into a cache, which cannot be written: {error}. "
            "Set TILEBOOK_CACHE_DIR to a writable folder."
        ) from None
    return path


def load(path: Path) -> None:
    """Make the built library ready in this worker."""
    ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    # It copies whole tensors in every iteration. Keeping freed memory saves the page faults.
    for limit in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
        ctypes.CDLL(None).mallopt(limit, 2**25)


def unlike_the_chip(instruction: Instruction) -> str | None:
    """What it is, if the interpreter is known to compute `instruction` in another way than the chip."""
    name, options = instruction.name, instruction.options
    if name == "TVecDup" and instruction.has_runtime_scalar:
        return "a fill with a symbolic scalar"  # it writes 0
    if name == "TIndexOutcast":
        return "scatter_update"  # it stops at a negative slot, which the chip skips
    if name in ("TStore", "TExtract") and options[:1] == ("TStoreConfig",) and options[-1] == "1":
        return "a matmul's relu"  # it leaves that out
    if name == "TCast":
        mode, saturation = _ROUNDING[int(options[0])], options[1]
        is_float = ["int" not in operand.dtype for operand in instruction.operands]
        alike = ("none", "rint") if is_float[0] or not is_float[1] else ("rint", "floor", "ceil", "trunc")
        if mode not in alike or saturation == "ON":
            return "a cast's rounding or saturation"
    return None


def _is_whole(path: Path) -> bool:
    """Loading a cut-off library is a bus error, so its size is kept beside it."""
    try:
        return path.with_suffix(".size").read_text() == str(path.stat().st_size)
    except (OSError, ValueError):
        return False


def _compile(compiler: str, pypto_lib: Path, target: Path, scratch: Scratch) -> None:
    import torch

    torch_root, source = Path(torch.__file__).parent, pypto_lib / "calculator"
    standard, oldest = language(torch.__version__)
    # -O0 builds soonest and costs little at run time, since the arithmetic happens inside libtorch.
    command = [compiler, f"-std={standard}", "-O0", "-s", "-w", "-shared", "-fPIC", "-D__DEVICE__", "-o", str(target)]
    command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    for include in torch_root / "include", torch_root / "include/torch/csrc/api/include", source / "include":
        command += ["-isystem", str(include)]
    whole = scratch.folder / "whole.cpp"  # one file, so that torch's headers are read once
    whole.write_text(_STABLE_TIES + "".join(f"#include <{part.name}>\n" for part in sorted(source.glob("src/*.cpp"))))
    command += ["-I", str(source / "src"), str(whole)]
    command += [f"-L{pypto_lib}", f"-L{torch_root / 'lib'}", "-Wl,--no-as-needed", "-lc_sec", "-ltorch_cpu", "-lc10"]
    environment = os.environ | {"TMPDIR": str(scratch.folder)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment, start_new_session=True) as build:
        try:
            scratch.watch(build.pid)
            said = build.communicate()[1].decode(errors="replace")
        finally:
            if build.returncode is None:
                os.killpg(build.pid, signal.SIGKILL)
    if build.returncode:
        cause = next((line for line in said.splitlines() if "error" in line), said[-500:])
        raise SetupError(
            f"g++ could not build PyPTO's interpreter against torch {torch.__version__}: {cause}\n"
            f"It needs g++ {oldest} or later and 3 GB of memory. `--run_mode emu` needs no build."
        )
