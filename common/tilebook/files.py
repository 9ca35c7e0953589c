"""Writes a file so that it appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tilebook.errors import SetupError


@contextlib.contextmanager
def whole(target: str | Path, advice: str = "") -> Iterator[Path]:
    """Gives a path to write to, which takes `target`'s place if the block ends well."""
    try:
        if is_stream(Path(target)):
            yield Path(target)
            return
        real = Path(target).resolve()  # through a link, so that the link survives
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".tilebook-") as folder:
            yield (draft := Path(folder, real.name))
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
    except OSError as error:
        raise SetupError(f"Cannot write {target}: {error.strerror}. {advice}".rstrip()) from None


def is_stream(path: Path) -> bool:
    """A pipe, a device, or a name such as /dev/stdout for a file that is already open: none can be replaced."""
    return path.exists() and (not path.is_file() or str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd"))
