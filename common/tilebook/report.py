"""How results reach the user: tables on the screen, and rows in JSON files."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tilebook import files

Row = dict[str, Any]
RELAYED_VARIABLE = "TILEBOOK_RELAYED_TO_TERMINAL"  # set for a process whose output reaches one by way of a file


def console(json_target: str | None = None) -> Console:
    """Markup is off, since paths and messages are text. With `--json -`, stdout is kept for the JSON."""
    stream = sys.stderr if json_target == "-" else sys.stdout
    width = None if stream.isatty() or os.environ.get(RELAYED_VARIABLE) else 200
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False, soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], left: int) -> Table:
    """The first `left` columns are text and the rest figures. A column with nothing in it is left out."""
    rows = list(rows)
    kept = [i for i in range(len(headings)) if any(row[i] for row in rows)]
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i in kept:
        result.add_column(headings[i], justify="left" if i < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*(row[i] or "" for i in kept))
    return result


def figure(value: float | None, spec: str, unit: str = "") -> str:
    return "" if value is None else f"{value:{spec}}{unit}"


@contextlib.contextmanager
def activity(text: str) -> Iterator[None]:
    """A line on a terminal that goes when the block ends. It starts no thread, as workers are forked inside."""
    show = sys.stderr.isatty()
    if show:
        print(f"{text} ...\r", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if show:
            print("\x1b[2K", end="", file=sys.stderr, flush=True)


def write(target: str, text: str) -> None:
    if target == "-":
        print(text)
        return
    with files.whole(target) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def write_json(target: str | None, rows: Sequence[Row]) -> None:
    if target:
        write(target, json.dumps(rows, indent=2, allow_nan=False))
