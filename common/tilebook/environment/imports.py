"""Imports torch, torch_npu and pypto, and turns each known way in which that fails into its cause and fix."""

import importlib
import importlib.util
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

from tilebook.environment import cann
from tilebook.environment.folders import replace_unwritable_pypto_folders
from tilebook.errors import SetupError

PYPTO_VERSION = "0.2.0"
STAND_IN_VERSION = "0.0+standin"  # of the torch_npu that `tilebook run` provides
PYPTO_PYTHONS = ((3, 10), (3, 11), (3, 12))
# For each CANN, a torch and torch_npu that torch_npu's table of versions pairs with it.
TORCH_PAIRS: dict[tuple[int, ...], tuple[str, str]] = {
    (8, 5): ("2.8.0", "2.8.0.post2"),
    (9, 0): ("2.8.0", "2.8.0.post4"),
    (9, 1): ("2.12.0", "2.12.0"),
}
# On x86_64 most releases of torch_npu require torch's +cpu build, which only this index has.
CPU_INDEX = "--extra-index-url https://download.pytorch.org/whl/cpu"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """(2, 8) for 2.8.0+cpu and for 2.8.0.post4."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def import_torch() -> ModuleType:
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        if _is_absent(error, "torch"):
            raise SetupError(
                f"torch is not installed in {sys.executable}. Run `source set_env.sh`, or `pip install 'torch>=2.6'`."
            ) from None
        if "torch_npu" in str(error):
            raise SetupError(
                f"`import torch` fails because it loads torch_npu, which fails: {_root_cause(error)}. "
                f"{_torch_npu_fix()} Without a chip, run `pip uninstall torch_npu` or "
                "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0`."
            ) from None
        raise SetupError(f"`import torch` fails: {_root_cause(error)}. {_reinstall('torch')}") from None
    if not hasattr(torch, "Tensor"):
        raise SetupError(f"`import torch` finds {location('torch')}, which is not PyTorch. Rename or move it.")
    if release(torch.__version__) < (2, 6):
        raise SetupError(f"torch is {torch.__version__}; tilebook needs 2.6 or later. Run `pip install 'torch>=2.6'`.")
    return torch


def import_torch_npu() -> ModuleType:
    torch = import_torch()
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:
        if _is_absent(error, "torch_npu"):
            warning = "" if cann.home() else " Set up CANN first: without it, torch_npu breaks `import torch`."
            raise SetupError(
                f"torch_npu is not installed.{warning} {_install_torch_npu(torch.__version__)} {cann.HOST_MODES}"
            ) from None
        raise SetupError(f"`import torch_npu` fails: {_root_cause(error)}. {_torch_npu_fix()}") from None
    if torch_npu.__version__ == STAND_IN_VERSION:
        raise SetupError(
            "the npu mode needs a chip, and this torch_npu is the stand-in of `tilebook run`. Run the command without "
            "`tilebook run`, or choose `--run_mode emu` and CPU tensors."
        )
    if mismatch := _mismatch(torch.__version__, torch_npu.__version__):
        raise SetupError(mismatch)
    return torch_npu


def import_pypto() -> ModuleType:
    folder = location("pypto")
    if folder is None:
        raise SetupError(
            why_pypto_has_no_wheel()
            or f"pypto is not installed in {sys.executable}. Run `pip install pypto=={PYPTO_VERSION}`."
        )
    # Judged on disk, so that the stranger is named even where importing it fails.
    if not (folder / "frontend").is_dir():
        raise SetupError(
            f"`import pypto` finds {folder}, which is not CANN's PyPTO (it has no pypto.frontend); an unrelated "
            f"project shares the name. Uninstall it or take it off the path, then run "
            f"`pip install pypto=={PYPTO_VERSION}`."
        )
    if "pypto" not in sys.modules:
        replace_unwritable_pypto_folders()
    try:
        return importlib.import_module("pypto")
    except Exception as error:
        cause = _root_cause(error)
        if cann.home() and isinstance(error, OSError | ImportError) and ".so" in cause:
            raise SetupError(
                f"`import pypto` fails: {cause}. ASCEND_HOME_PATH is set ({cann.home()}), so PyPTO wants CANN's "
                f"libraries, and they do not load. {cann.how_to_load()} Without a chip, run `unset ASCEND_HOME_PATH`."
            ) from None
        fix = _reinstall("pypto")
        if is_canns_pypto():
            fix = (
                "This is CANN's own copy, which builds its bindings at the first import in a Python that it has none "
                "for. That needs the system's cmake, Python's headers and `pip install 'pybind11>=2.13.6'`."
            )
        raise SetupError(f"`import pypto` fails in {folder}: {cause}. {fix}") from None


def is_canns_pypto() -> bool:
    folder, home = location("pypto"), cann.home()
    return bool(home and folder and folder.resolve().is_relative_to(home.resolve()))


def why_pypto_has_no_wheel() -> str | None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return (
            f"PyPTO has wheels for Linux on x86_64 and aarch64 only, and this is {platform.system()} on "
            f"{platform.machine()}. Use a Linux machine, container or WSL."
        )
    if sys.version_info[:2] not in PYPTO_PYTHONS:
        return (
            f"PyPTO {PYPTO_VERSION} has no wheel for Python {sys.version_info[0]}.{sys.version_info[1]}. Install "
            "tilebook in Python 3.10, 3.11 or 3.12. Only `--run_mode cuda` works without PyPTO."
        )
    return None


def _torch_npu_fix() -> str:
    torch, torch_npu = installed_version("torch"), installed_version("torch_npu")
    return (torch and torch_npu and _mismatch(torch, torch_npu)) or f"It needs CANN's libraries. {cann.how_to_load()}"


def _mismatch(torch: str, torch_npu: str) -> str | None:
    if release(torch) == release(torch_npu):
        return None
    return f"torch_npu {torch_npu} is not built for torch {torch}. {_install_torch_npu(torch)}"


def _install_torch_npu(torch: str) -> str:
    found = release(cann.version() or "")
    known = found if found in TORCH_PAIRS else (9, 0)
    paired_torch, torch_npu = TORCH_PAIRS[known]
    return (
        f"Run `pip install 'torch_npu=={torch.partition('+')[0]}.*' {CPU_INDEX}`, or install the pair for your CANN "
        f"(for {known[0]}.{known[1]}: `pip install torch=={paired_torch} torch_npu=={torch_npu} {CPU_INDEX}`)."
    )


def _reinstall(distribution: str) -> str:
    version = installed_version(distribution)
    pin = f"=={version.partition('+')[0]}" if version else ""
    return f"Run `pip check` to see what it lacks, or `pip install --force-reinstall --no-deps {distribution}{pin}`."


def location(module: str) -> Path | None:
    """The folder or file that `import module` would load."""
    spec = importlib.util.find_spec(module)
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or module]))) if spec else None


def _is_absent(error: Exception, module: str) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name == module


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
