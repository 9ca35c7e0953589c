"""Built files, kept between runs. One that is damaged is built again, and a killed build leaves no half of one."""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from tilebook.environment.folders import cache_folder, naming_a_full_disk
from tilebook.environment.supervisor import Supervisor
from tilebook.errors import SetupError

VARIABLE = "TILEBOOK_CACHE_DIR"
MOST_FILES = 8000  # a kernel takes about 100 KB


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


def kept(name: str, make: Callable[[Supervisor, Path], None]) -> Path:
    """The file of that name. If it is not there whole, `make(supervisor, path)` builds it in a temporary folder."""
    import filelock

    logging.getLogger("filelock").setLevel(logging.INFO)  # a script that imports pypto first has DEBUG turned on
    path = cache_folder() / "builds" / name
    if _is_whole(path):
        return path
    try:
        with naming_a_full_disk(VARIABLE):
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_name(f"{name}.lock")):
                if not _is_whole(path):
                    with Supervisor(parent=path.parent) as supervisor:
                        make(supervisor, built := supervisor.folder / name)
                        _seal(path).write_text(digest(built.read_bytes()))
                        built.replace(path)
            _forget_oldest(path.parent)
    except OSError as error:
        raise SetupError(
            f"The sim mode builds into a cache, which cannot be written: {error}. Set {VARIABLE} to a writable folder."
        ) from None
    return path


def _seal(path: Path) -> Path:
    return path.with_name(f"{path.name}.sum")


def _is_whole(path: Path) -> bool:
    try:
        return _seal(path).read_bytes() == _checksum(path, path.stat().st_ctime_ns).encode()
    except OSError:
        return False


@functools.cache
def _checksum(path: Path, changed_at: int) -> str:
    return digest(path.read_bytes())


def _forget_oldest(folder: Path) -> None:
    if len(os.listdir(folder)) > MOST_FILES:
        with contextlib.suppress(FileNotFoundError):  # another process is at it too
            for path in sorted(folder.glob("kernel-*"), key=os.path.getmtime)[: MOST_FILES // 4]:
                path.unlink()
