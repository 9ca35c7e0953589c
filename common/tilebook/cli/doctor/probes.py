"""One probe for each thing that a mode needs. Each returns what it found, or raises a SetupError with the fix."""

import importlib.util
import inspect
import platform
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from tilebook.environment import cann, device_compiler, imports, versions
from tilebook.environment.devices import select_npu
from tilebook.environment.folders import cache_folder, can_write
from tilebook.environment.host_compiler import OLDEST_COMPILER, require_compiler
from tilebook.errors import SetupError
from tilebook.tiling import store


class Probe(NamedTuple):
    name: str
    look: Callable[[], str]
    modes: tuple[str, ...]  # those that cannot run without it
    after: tuple[str, ...] = ()  # it is not tried if one of these failed
    package: str | None = None  # shown from disk if it is not tried


def python() -> str:
    found = f"{platform.python_version()}, {sys.executable}, {platform.system()} on {platform.machine()}"
    if imports.location("pypto") is None and (why := imports.why_pypto_has_no_wheel()):
        raise SetupError(f"{found}. {why}")
    return found


def libraries() -> str:
    names = "filelock", "matplotlib", "numpy", "platformdirs", "rich"
    if absent := [name for name in names if importlib.util.find_spec(name) is None]:
        raise SetupError(f"Not installed: {', '.join(absent)}. Run `pip install {' '.join(absent)}`.")
    return ", ".join(f"{name} {imports.installed_version(name)}" for name in names)


def torch() -> str:
    return f"{imports.import_torch().__version__}, {imports.location('torch')}"


def pypto() -> str:
    module = imports.import_pypto()
    found = f"{imports.installed_version('pypto')}, {imports.location('pypto')}"
    if imports.is_canns_pypto():
        found += "; this is CANN's own copy, the one to use for the npu mode"
    # CANN 9.1's copy and the development branch have one version number, and differ in this keyword.
    if (new_ir := inspect.signature(module.frontend.jit).parameters.get("new_ir")) and new_ir.default:
        found += "; it has the new front end (new_ir), which tilebook's kernels have been traced in but not compiled by"
    return found


def pypto_release() -> str:
    return f"{versions.require_tried().name}, which the host modes have been run with"


def compiler() -> str:
    path = require_compiler()
    version = subprocess.run([path, "-dumpfullversion", "-dumpversion"], capture_output=True, text=True).stdout.strip()
    if imports.release(version) < imports.release(OLDEST_COMPILER):
        raise SetupError(
            f"{path} is version {version or 'unknown'}, and the software chip needs {OLDEST_COMPILER} or later. "
            "Put a newer g++ first on PATH."
        )
    return f"{version}, {path}"


def cache() -> str:
    folder = cache_folder()
    if not can_write(folder):
        raise SetupError(f"Cannot write {folder}. Set TILEBOOK_CACHE_DIR, or HOME, to a writable folder.")
    return str(folder)


def tilings() -> str:
    store.require_writable()
    return f"{len(store.read())} stored, {store.path()}"


def cann_toolkit() -> str:
    folder = cann.require_home()
    return f"{cann.version() or 'unknown version'}, {folder}"


def torch_npu() -> str:
    return f"{imports.import_torch_npu().__version__}, which pairs with torch {imports.import_torch().__version__}"


def npu() -> str:
    index, runtime = select_npu(), imports.import_torch_npu().npu
    return f"{runtime.get_device_name(index)}, device {index} of {runtime.device_count()} (TILE_FWK_DEVICE_ID)"


def driver() -> str:
    if not (found := cann.driver_version()):
        return f"of unknown version, as {cann.DRIVER_INFO} gives none"
    version = versions.in_use() or versions.TRIED[-1]  # a later release asks for no less
    if imports.release(found) < imports.release(version.oldest_driver):
        raise SetupError(
            f"The driver is {found}, and this PyPTO needs {version.oldest_driver} or later. Upgrade the driver and its "
            "firmware, as docs/npu.md says."
        )
    return f"{found}; this PyPTO needs {version.oldest_driver} or later"


def triton() -> str:
    from tilebook.cuda import toolchain

    return f"{toolchain.triton.__version__}, {imports.location('triton')}"


def gpu() -> str:
    from tilebook.runtime import cuda

    return f"{cuda.device()}, {cuda.describe()}"


ASCEND = ("npu", "sim", "emu")
PROBES = (
    Probe("Python", python, ASCEND),
    Probe("libraries", libraries, (*ASCEND, "cuda")),
    Probe("torch", torch, (*ASCEND, "cuda")),
    Probe("pypto", pypto, ASCEND, after=("Python", "torch"), package="pypto"),
    Probe("pypto release", pypto_release, ("sim", "emu"), after=("pypto",)),
    Probe("g++", compiler, ("npu", "sim")),
    Probe("cache", cache, ("sim",), after=("libraries",)),
    Probe("tilings", tilings, (), after=("libraries",)),
    Probe("CANN", cann_toolkit, ("npu",)),
    Probe("pto-isa", device_compiler.require_matching_headers, ("npu",), after=("CANN",)),
    Probe("programs", device_compiler.require_programs, ("npu",), after=("CANN",)),
    Probe("AI CPU g++", device_compiler.require_control_compiler, (), after=("CANN",)),
    Probe("driver", driver, ("npu",), after=("CANN",)),
    Probe("torch_npu", torch_npu, ("npu",), after=("torch",), package="torch_npu"),
    Probe("NPU", npu, ("npu",), after=("torch_npu",)),
    Probe("Triton", triton, ("cuda",), after=("torch",), package="triton"),
    Probe("GPU", gpu, ("cuda",), after=("Triton",)),
)
