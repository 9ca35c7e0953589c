"""A temporary folder, and the process that works in it. Neither outlives its owner, however that ends."""

import shutil
import subprocess
import tempfile
from pathlib import Path

# A signal leaves Python no chance to clean up, so a shell waits on a pipe. It is sent the process group, and later
# a line if all is well. If the pipe closes instead, the owner has died.
_JANITOR = 'read -r group; read -r _ && exit; kill -s KILL -- "-$group"; command -p rm -rf -- "$0"'


class Scratch:
    def __init__(self, parent: Path | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tilebook-", dir=parent)).absolute()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a signal to the owner's whole group
        )

    def watch(self, group: int) -> None:
        """Name the process group that works in the folder."""
        assert self._janitor.stdin
        self._janitor.stdin.write(b"%d\n" % group)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self._janitor.returncode is None:
            self._janitor.communicate(b"\n\n")
