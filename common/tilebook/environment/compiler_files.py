"""Where PyPTO's compiler writes on an NPU box. Left alone, it leaves up to 500 MB for each compile under ./output."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from tilebook.environment.folders import can_write
from tilebook.errors import SetupError

VARIABLE = "TILE_FWK_OUTPUT_DIR"
_SAFE_IN_A_SHELL = re.compile(r"[\w@+,./-]+")  # PyPTO puts the path in commands and Makefiles unquoted


class CompilerFiles:
    """The folder that the user has named, or else a temporary one. PyPTO makes a folder in it for each compile."""

    def __init__(self) -> None:
        named = os.environ.get(VARIABLE) or os.environ.get("TILEBOOK_KEEP_OUTPUT")
        self._is_temporary = not named
        self._kept: set[Path] = set()
        if not named:
            parent = tempfile.gettempdir()
            named = tempfile.mkdtemp(prefix="tilebook-", dir=parent if _SAFE_IN_A_SHELL.fullmatch(parent) else "/tmp")
        elif not (_SAFE_IN_A_SHELL.fullmatch(named) and can_write(named)):
            raise SetupError(
                f"PyPTO cannot compile in {named}. Give --keep-output or {VARIABLE} a writable folder whose path has "
                "no space or other character that a shell reads."
            )
        self.folder = Path(named)
        self.folder.mkdir(parents=True, exist_ok=True)

    def keep_last(self, pid: int) -> Path | None:
        """The files of that process's last compile, which `clear` then spares."""
        compiles = self.folder.glob("*" if self._is_temporary else f"output_*_{pid}_*")
        if last := max(compiles, default=None):  # each name starts with its time
            self._kept.add(last)
        return last

    def clear(self) -> None:
        if self._is_temporary:
            for folder in set(self.folder.iterdir()) - self._kept if self._kept else [self.folder]:
                shutil.rmtree(folder, ignore_errors=True)
