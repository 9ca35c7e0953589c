"""What PyPTO needs to build a kernel for the chip. Each `require_` returns its find or raises with the fix.

`tilebook doctor` asks these, and so does a failed compile. No run is refused by them: a box that works is right.
"""

import shlex
import shutil
from pathlib import Path

from tilebook.environment import cann, imports
from tilebook.errors import SetupError

_SYSTEM_PACKAGES = {"make": "make", "g++": "g++", "ld": "binutils", "objcopy": "binutils"}
_CANNS_PROGRAMS = ("bisheng", "ld.lld")
_CONTROL_COMPILER = "toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-g++"
# Names that tell pto-isa's releases apart: the first came in 9.0, the second is in 9.0 alone, the third came in 9.1.
_TELLTALES = ("SaturationMode", "TSETFMATRIX", "DivAlgorithm")


def require_programs() -> str:
    fixes = []
    if packages := sorted({package for name, package in _SYSTEM_PACKAGES.items() if not shutil.which(name)}):
        names = " ".join(packages)
        fixes.append(f"Run `apt-get install {names}` or `dnf install {names.replace('g++', 'gcc-c++')}`.")
    if not all(map(shutil.which, _CANNS_PROGRAMS)):
        fixes.append(f"CANN's toolkit brings {' and '.join(_CANNS_PROGRAMS)}. {cann.how_to_load()}")
    programs = *_CANNS_PROGRAMS, *_SYSTEM_PACKAGES
    if absent := [name for name in programs if not shutil.which(name)]:
        raise SetupError(f"A launch runs programs that are not on PATH: {', '.join(absent)}. {' '.join(fixes)}")
    return f"{', '.join(programs)}; bisheng is {shutil.which('bisheng')}"


def require_control_compiler() -> str:
    """A kernel's loops run on the chip's AI CPU. Without this, PyPTO puts a breakpoint in their place, unasked."""
    if not (path := cann.require_home() / _CONTROL_COMPILER).exists():
        raise SetupError(
            f"There is no {path}, which builds a kernel's loops for the chip's AI CPU. Install CANN's whole toolkit."
        )
    return str(path)


def require_matching_headers() -> str:
    """pto-isa must match PyPTO, whatever the CANN: every kernel includes all of PyPTO's own headers."""
    headers, pypto = cann.require_pto_isa(), imports.location("pypto")
    needed = _telltales_in(pypto / "lib/include") if pypto else []
    present = _telltales_in(headers)
    if not (lacking := [name for name in needed if name not in present]):
        return f"{headers}, which has what this PyPTO asks of it"
    problem = (
        f"The pto-isa headers in {headers} lack {' and '.join(lacking)}, so no kernel of PyPTO "
        f"{imports.installed_version('pypto')} compiles with them."
    )
    if "TSETFMATRIX" not in needed:
        raise SetupError(f"{problem} It needs those of its own CANN, 9.1 or later: `unset PTO_TILE_LIB_CODE_PATH`.")
    if own := cann.own_pypto():
        raise SetupError(
            f"{problem} Use the PyPTO that this CANN brings, with CANN's headers: `unset PTO_TILE_LIB_CODE_PATH; "
            f"export PYTHONPATH={shlex.quote(str(own.parent))}:$PYTHONPATH`."
        )
    raise SetupError(f"{problem} {cann.GET_PTO_ISA}")


def _telltales_in(folder: Path) -> list[str]:
    text = b"".join(path.read_bytes() for path in folder.rglob("*.h*") if path.is_file())
    return [name for name in _TELLTALES if name.encode() in text]


def what_is_wrong() -> str | None:
    """Why no kernel can compile on this box, if that is so."""
    try:
        require_programs()
        require_matching_headers()
    except SetupError as error:
        return str(error)
    return None
