"""The file of tuned tilings. docs/tuning.md describes its format."""

import functools
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

from tilebook import files
from tilebook.environment.folders import data_folder
from tilebook.errors import SetupError

FORMAT = 1
KEY = ("operator", "rule", "chip", "dtype", "bucket", "basis", "source")
BASES = ("measured", "modelled")  # the first outranks the second

Entry = dict[str, Any]


class TilingWarning(UserWarning):
    """A stored tiling was passed over."""


def path() -> Path:
    return Path(os.environ.get("TILEBOOK_TILINGS") or data_folder() / "tilings.json").expanduser()


def read() -> list[Entry]:
    return _document(path())["entries"]


def in_use() -> dict[tuple[str, ...], list[Entry]]:
    """The entries by operator, rule, dtype and bucket. A process reads the file once, so no launch waits for a disk."""
    return _read_once(os.environ.get("TILEBOOK_TILINGS"))


@functools.cache
def _read_once(_name: str | None) -> dict[tuple[str, ...], list[Entry]]:
    found: dict[tuple[str, ...], list[Entry]] = {}
    try:
        for entry in read():
            found.setdefault((entry["operator"], entry["rule"], entry["dtype"], entry["bucket"]), []).append(entry)
    except SetupError as error:  # a file that cannot be used costs speed, not results
        warnings.warn(f"{error} Until then, tilings come from the rules.", TilingWarning, stacklevel=2)
    return found


def save(entry: Entry) -> None:
    """Add `entry`, in place of one with the same key. Every other entry, and any key that we do not know, is kept."""
    import filelock

    target, advice = path().resolve(), "Set TILEBOOK_TILINGS to another file."
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock"):
            document = _document(target)
            others = [old for old in document["entries"] if _key(old) != _key(entry)]
            document["entries"] = sorted([*others, entry], key=_key)
            with files.whole(target, advice) as draft:
                draft.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write {target}: {error.strerror}. {advice}") from None
    _read_once.cache_clear()


def require_writable() -> None:
    """So that a search is refused before it starts, not lost when it ends."""
    read()
    folder = next(parent for parent in path().resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SetupError(
            f"Cannot write {path()}: {folder} is no writable folder. Set TILEBOOK_TILINGS to another file."
        )


def _key(entry: Entry) -> tuple[str, ...]:
    return tuple(entry[name] for name in KEY)


def _document(file: Path) -> dict[str, Any]:
    def damaged(why: str) -> SetupError:
        return SetupError(f"{file} is damaged: {why}. It was left as it is. Mend it, or move it away to start anew.")

    try:
        data = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {"format": FORMAT, "entries": []}
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}. Set TILEBOOK_TILINGS to another file.") from None
    try:
        # Given bytes, json copes with a BOM and with UTF-16. An empty file holds nothing that could be lost.
        document = json.loads(data) if data.strip() else {"format": FORMAT, "entries": []}
    except ValueError as error:
        raise damaged(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int or document["format"] < 1:
        raise damaged('it has no "format" number')
    if document["format"] > FORMAT:
        raise SetupError(
            f"{file} has format {document['format']}, from a newer tilebook; this one reads format {FORMAT}. "
            "It was left as it is. Upgrade tilebook, or set TILEBOOK_TILINGS to another file."
        )
    if not isinstance(document.get("entries"), list):
        raise damaged('it has no "entries" list')
    for number, entry in enumerate(document["entries"], 1):
        if problem := _problem(entry):
            raise damaged(f"entry {number} {problem}")
    return document


def _problem(entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return "is not an object"
    for name in KEY:
        if not isinstance(entry.get(name), str):
            return f'has no text for "{name}"'
    if entry["basis"] not in BASES:
        return f'has the basis "{entry["basis"]}", not "measured" or "modelled"'
    if not isinstance(entry.get("tiling"), dict):
        return 'has no "tiling" object'
    if any(isinstance(value, float) and not math.isfinite(value) for value in entry["tiling"].values()):
        return "has a tiling that is not finite"
    return None
