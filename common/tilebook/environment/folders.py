"""The user's folders. Nothing is ever written inside the installed package."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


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
