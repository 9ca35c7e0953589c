"""The user's folders. Nothing is ever written inside the installed package."""

import atexit
import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tilebook.errors import SetupError


def cache_folder() -> Path:
    """For what can be built again."""
    import platformdirs

    return Path(os.environ.get("TILEBOOK_CACHE_DIR") or platformdirs.user_cache_dir("tilebook")).expanduser().absolute()


def data_folder() -> Path:
    """For what would be a loss."""
    import platformdirs

    return Path(platformdirs.user_data_dir("tilebook"))


def can_write(folder: str | Path) -> bool:
    """Whether the folder takes a file, or could be made. It is tried, since os.access tells root yes."""
    folder = Path(folder).absolute()
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if os.path.lexists(path))):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def naming_a_full_disk(variable: str) -> Iterator[None]:
    """`variable` is the one that moves what the block writes."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SetupError(f"The disk is full: {error}. Free some space, or set {variable} to another folder.") from None


def require_room(folder: Path, variable: str) -> None:
    """For after another program has written there. It is tried, since a quota does not show as a lack of space."""
    with naming_a_full_disk(variable):
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(2**16))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from None


def replace_unwritable_pypto_folders() -> None:
    """PyPTO aborts the process, as it is imported, if it cannot make its folders. They are under HOME by default."""
    home, work = os.environ.get("HOME", ""), os.environ.get("ASCEND_WORK_PATH")
    for variable, default, inside in (
        ("PYPTO_HOME", f"{home}/.pypto", "run"),
        ("ASCEND_PROCESS_LOG_PATH", f"{work or home + '/ascend'}/log", "debug/plog"),
    ):
        if not can_write(Path(os.environ.get(variable) or default, inside)):
            os.environ[variable] = tempfile.mkdtemp(prefix="tilebook-")
            atexit.register(shutil.rmtree, os.environ[variable], ignore_errors=True)
