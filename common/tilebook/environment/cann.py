"""Finds CANN, the pto-isa headers and the driver on disk. Each `require_` returns its find or raises with the fix."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from tilebook.errors import SetupError

HOST_MODES = "Without a chip, use `--run_mode sim`."
GET_PTO_ISA = (
    "PyPTO 0.2.0 needs pto-isa 9.0, whatever the CANN. Run `git clone -b 9.0.0 https://gitcode.com/cann/pto-isa.git` "
    "and `export PTO_TILE_LIB_CODE_PATH=$PWD/pto-isa`."
)
DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")


def home() -> Path | None:
    value = os.environ.get("ASCEND_HOME_PATH")
    return Path(value) if value else None


def own_pypto() -> Path | None:
    """The PyPTO that CANN brings from 9.1 on."""
    folder = home()
    return own if folder and os.path.isdir(own := folder / "python/site-packages/pypto") else None


def set_env_script() -> Path | None:
    """CANN's own set_env.sh. Our set_env.sh looks in the same places."""
    if (folder := home()) and os.path.isdir(folder):
        folders = [folder, folder.parent]
    else:
        roots = Path(os.path.expanduser("~/Ascend")), Path("/usr/local/Ascend")
        folders = [root / name for root in roots for name in ("cann", "ascend-toolkit")]
    return next((folder / "set_env.sh" for folder in folders if os.path.isfile(folder / "set_env.sh")), None)


def how_to_load() -> str:
    """The fix for a shell in which CANN's libraries cannot be found."""
    if script := set_env_script():
        return f"Run `source {shlex.quote(str(script))}`."
    return "Install CANN's toolkit and the chip's ops package, then source CANN's set_env.sh."


def require_home() -> Path:
    folder = home()
    if folder is None:
        raise SetupError(f"CANN is not set up: ASCEND_HOME_PATH is not set. {how_to_load()} {HOST_MODES}")
    if not os.path.isdir(folder):
        raise SetupError(
            f"ASCEND_HOME_PATH is {folder}, which is no folder. {how_to_load()} "
            "Without a chip, run `unset ASCEND_HOME_PATH`."
        )
    return folder


def require_pto_isa() -> Path:
    """The headers that every kernel is built with. PyPTO would miss them only at its first compile, in an assert."""
    if override := os.environ.get("PTO_TILE_LIB_CODE_PATH"):
        if os.path.isdir(headers := Path(override, "include/pto")):
            return headers
        raise SetupError(
            f"PTO_TILE_LIB_CODE_PATH is {override}, which has no include/pto, and PyPTO then looks nowhere else. "
            "Set it to the root of pto-isa, or unset it to use CANN's own headers."
        )
    folder = require_home()
    if os.path.isdir(headers := folder / "include/pto"):
        return headers
    missing = f"The pto-isa headers are not in {headers}."
    for elsewhere in folder.glob("*-linux/include/pto"):
        raise SetupError(f"{missing} Run `export PTO_TILE_LIB_CODE_PATH={shlex.quote(str(elsewhere.parents[1]))}`.")
    fix = "Install this CANN's pto-isa package, or set PTO_TILE_LIB_CODE_PATH to it." if own_pypto() else GET_PTO_ISA
    raise SetupError(f"{missing} {fix}")


def version() -> str | None:
    folder = home()
    patterns = "*-linux/ascend_toolkit_install.info", "compiler/version.info", "opp/version.info"
    return _version_in(path for pattern in patterns for path in folder.glob(pattern)) if folder else None


def driver_version() -> str | None:
    return _version_in([DRIVER_INFO])


def _version_in(files: Iterable[Path]) -> str | None:
    for path in files:
        with contextlib.suppress(OSError):
            if found := re.search(r"^version=(\S+)", path.read_text(errors="replace"), re.MULTILINE | re.IGNORECASE):
                return found[1]
    return None
