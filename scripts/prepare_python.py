"""The Python half of set_env.sh: sees that tilebook's packages are installed, and prints the venv to activate, if any.

It installs into the checkout's .venv and nowhere else. A torch that is already there is borrowed, never replaced:
on an NPU box it was chosen to match torch_npu and CANN.
"""

import contextlib
import fcntl
import importlib
import importlib.util
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"

FRESH_TORCH = "torch==2.13.0"
FRESH_PYPTO = "pypto==0.2.0"
CANNS_PYPTO = "0.2.1"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"  # on x86_64, torch_npu may require a +cpu torch from here
FRESH_TRITON = "triton==3.6.*"
# Each is built for one torch, so whichever version is there stays.
TIED_TO_TORCH = ("torch", "torch_npu", "triton")
# .pth files are read in order of name, and borrowed packages must come after this checkout's.
BORROWED = "zz_tilebook_borrowed.pth"


def say(message: str) -> None:
    print(f"set_env.sh: {message}", file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    say(message)
    sys.exit(2)


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def release(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def has_this_checkout() -> bool:
    spec = importlib.util.find_spec("tilebook")
    return bool(spec and spec.origin and Path(spec.origin).resolve().parent == ROOT / "common" / "tilebook")


def missing(extras: list[str]) -> list[str] | None:
    """The requirements of pyproject.toml that this Python does not meet. None if it lacks the means to tell."""
    try:
        from packaging.requirements import Requirement

        toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    except ImportError:
        return None
    project = toml.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    known = project["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in known]:
        fail(f"TILEBOOK_EXTRAS names {', '.join(unknown)}, but the extras are {', '.join(known)}.")

    def is_met(wanted: Requirement) -> bool:
        # Any copy counts, since a later CANN may put a pypto of its own ahead of ours.
        return bool(wanted.marker and not wanted.marker.evaluate()) or any(
            wanted.name in TIED_TO_TORCH or wanted.specifier.contains(found.version, prereleases=True)
            for found in metadata.distributions(name=wanted.name)
        )

    lines = project["dependencies"] + [line for extra in extras for line in known[extra]]
    return [line for line in lines if not is_met(Requirement(line))]


def require_usable_platform() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        fail(
            f"PyPTO has wheels for Linux on x86_64 and aarch64 only, and this is {platform.system()} on "
            f"{platform.machine()}. Use a Linux machine, container or WSL."
        )


def require_usable_torch() -> None:
    if (torch := version("torch")) and release(torch) < (2, 6):
        fail(
            f"{sys.executable} has torch {torch}, and tilebook needs 2.6 or later. Nothing was changed. Upgrade it "
            "(and torch_npu with it), or name a Python that has no torch: export TILEBOOK_PYTHON=/path/to/python3"
        )


@contextlib.contextmanager
def venv_lock() -> Iterator[None]:
    """Two shells that start together take turns."""
    folder = os.open(ROOT, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems lock no folder
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def make_venv() -> None:
    require_usable_torch()
    torch = version("torch")
    say(f"making {VENV} with Python {platform.python_version()}" + (f" and its torch {torch}" if torch else ""))
    try:
        made = subprocess.run([sys.executable, "-m", "venv", str(VENV)], capture_output=True, text=True)
        if made.returncode:
            fail(
                f"`{sys.executable} -m venv` failed: {(made.stderr + made.stdout).strip()}\n"
                "The checkout must be writable, and Debian and Ubuntu need `apt-get install python3-venv`."
            )
        if torch:
            borrow_packages()
    except BaseException:
        shutil.rmtree(VENV, ignore_errors=True)  # it is ours, and half of one would be taken for a whole one
        raise


def borrow_packages() -> None:
    """Let .venv see this Python's packages. `venv --system-site-packages` cannot, where this is itself a venv."""
    if version("setuptools"):  # the old one that comes with a venv would hide the one that torch asks for
        subprocess.run([VENV_PYTHON, "-I", "-m", "pip", "uninstall", "--yes", "setuptools"], capture_output=True)
    folders = [*site.getsitepackages(), site.getusersitepackages(), str(metadata.distribution("torch").locate_file(""))]
    lines = [f"import site; site.addsitedir({entry!a})\n" for entry in sys.path if entry in folders]
    Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(VENV)}), BORROWED).write_text("".join(lines))


def pip_install(*requirements: str) -> None:
    kept = [f"{name}=={found}" for name in TIED_TO_TORCH if (found := version(name))]
    if (numpy := version("numpy")) and release(numpy) < (2, 0):
        kept.append("numpy<2")  # what was built against NumPy 1, as CANN's tools are, fails to load under 2
    if version("pypto") != CANNS_PYPTO:
        kept.append(FRESH_PYPTO)
    constraints = VENV / "kept-versions.txt"
    constraints.write_text("\n".join(kept))
    say(f"installing {' '.join(requirements)} into {VENV}")
    if importlib.util.find_spec("pip") is None:  # uv makes venvs without it
        subprocess.run([sys.executable, "-m", "ensurepip"], stdout=subprocess.DEVNULL)
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
    if not sys.stderr.isatty():
        pip.append("--quiet")
    if subprocess.run([*pip, "-c", ".venv/" + constraints.name, *requirements], cwd=ROOT, stdout=sys.stderr).returncode:
        fail("pip failed, and says why above. Mend that and source set_env.sh again: it goes on where it stopped.")
    importlib.invalidate_caches()


def fill_venv(extras: list[str]) -> None:
    """Runs in .venv's Python."""
    if not (3, 10) <= sys.version_info[:2] <= (3, 12):
        fail(f"{VENV} has Python {platform.python_version()}, and PyPTO needs 3.10 to 3.12. Move it away, and retry.")
    require_usable_torch()
    if not has_this_checkout() or missing([]) != []:
        fresh = [FRESH_TORCH, *["--extra-index-url", CPU_INDEX] * ("npu" in extras)]
        pip_install(*([] if version("torch") else fresh), "-e", ".")
    torch = str(version("torch")).partition("+")[0]
    pins = {"triton": FRESH_TRITON, "torch_npu": f"torch_npu=={torch}.*"}
    if lacking := missing(extras):
        pip_install(*(pins.get(re.split(r"[^\w.-]", line)[0], line) for line in lacking))


def require_working_venv() -> None:
    """Also says so if .venv, made at another time, hides a torch or torch_npu that this Python has."""
    listing = "from importlib.metadata import distributions as d; print(*(x.version for n in %r for x in d(name=n)))"
    names = [name for name in ("torch", "torch_npu") if version(name)]
    try:
        theirs = subprocess.check_output([VENV_PYTHON, "-c", listing % names], text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        theirs = None
    if theirs is None or not (VENV / "pyvenv.cfg").is_file():
        fail(f"{VENV} is not a working venv; the Python that made it may be gone. Move or remove it, and retry.")
    if hidden := [f"{name} {version(name)}" for name in names if version(name) not in theirs.split()]:
        say(f"{VENV} does not use the {' and '.join(hidden)} of {sys.executable}. For that, remove it and retry.")


def main() -> int:
    extras = os.environ.get("TILEBOOK_EXTRAS", "").replace(",", " ").split()
    in_venv = Path(sys.prefix).resolve() == VENV.resolve()
    # The shell's `python3` is what will run the samples, so no other Python's packages will do.
    is_current = Path(shutil.which("python3") or "").parent == Path(sys.executable).parent
    if not in_venv and is_current and has_this_checkout() and missing(extras) == []:
        return 0
    require_usable_platform()
    with venv_lock():
        if in_venv:
            fill_venv(extras)
            print(VENV)
            return 0
        if not os.path.lexists(VENV):
            make_venv()
    require_working_venv()
    return subprocess.run([VENV_PYTHON, __file__]).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
