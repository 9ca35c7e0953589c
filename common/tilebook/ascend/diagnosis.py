"""Turns PyPTO's exception chains, C++ stacks and logs into one message: the kernel's line, the cause and the fix."""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

from tilebook.errors import TilebookError

_NOT_THE_USERS = ("pypto.", "tilebook.", "contextlib.")
_HINTS = {
    r"exceeds MEM_UB|[Ss]pill": "Make the vector tile smaller: the buffer holds all its live fp32 temporaries too.",
    r"opSequenceAfterOOO": "The cost model fails on some graphs that spill. Try a smaller vector tile.",
    r"exceeds MEM_L": "Make the cube tiles smaller.",
    r"tile shape not set": "Call pypto.set_vec_tile_shapes before the first vector operation.",
    r"expand one axis": "Broadcast along one axis at a time.",
    r"dtype of input tensors": "Bring both operands to one dtype with pypto.cast.",
    r"[Aa]lign": "Make the tile's last axis a multiple of 32 bytes.",
    r"out of bounds for storage": "Keep the view inside its tensor, or give it a valid_shape.",
}


class Failure(NamedTuple):
    cause: str
    line: str | None = None  # as file:line

    @classmethod
    def of(cls, error: BaseException, code: CodeType) -> "Failure":
        """PyPTO raises again at each level while it unwinds. The first exception is the one that tells."""
        while earlier := error.__cause__ or error.__context__:
            error = earlier
        node = getattr(error, "node", None)  # the parser's own errors carry the syntax that it refused
        text = str(error) if isinstance(error, RuntimeError) or node else f"{type(error).__name__}: {error}"
        if interpreted := re.search(r"filename: (.+)\nlineno: (\d+)\n(?s:.*)> = .*\n(.+)", text):
            return cls(tidy(interpreted[3]), f"{interpreted[1]}:{interpreted[2]}")
        lines = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not str(frame.f_globals.get("__name__", "") + ".").startswith(_NOT_THE_USERS)
        ]
        if not lines and getattr(node, "lineno", None):
            lines = [f"{code.co_filename}:{getattr(node, 'lineno', None)}"]
        return cls(tidy(text), lines[-1] if lines else None)


def tidy(text: str) -> str:
    """A vendor message without its error code, its C++ source position and its stack."""
    text = re.sub(r", func \w+, file .*", "", text, flags=re.DOTALL)
    text = re.sub(r"(?im)err_?code: \w+!|^\S+\.so\S*\(.*$|\x1b\[\d+m", "", text)
    return " ".join(text.split()).rstrip("!. ") + "."


def place(code: CodeType, line: str | None = None) -> str:
    return f"{line or f'{code.co_filename}:{code.co_firstlineno}'}: in {code.co_name}"


def explain(code: CodeType, failure: Failure, log: str, emulate: Callable[[], None] | None = None) -> str:
    cause, line = failure
    logged = re.search(r"^\[ERROR\].*?\[PASS\]:(?:\[[\w.]+\]:)?(.+)", log, re.MULTILINE)
    if logged and "Run pass failed" in cause:
        cause = tidy(logged[1])
    # The passes name no source line. emu knows most of their rules, and does; else a tile's fault is its setter's.
    line = line or _line_from_emu(emulate) or _tile_line(code, cause)
    hint = "".join(f" {fix}" for pattern, fix in _HINTS.items() if re.search(pattern, cause))
    return f"{place(code, line)}: {cause}{hint}"


def _line_from_emu(emulate: Callable[[], None] | None) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if emulate:
                emulate()
    except TilebookError as fault:
        found = re.match(r"(.+?:\d+)\b", str(fault))
        return found[1] if found else None
    except Exception:  # only a line number was wanted; PyPTO's error is the one to report
        pass
    return None


def _tile_line(code: CodeType, cause: str) -> str | None:
    if not re.search(r"MEM_|[Tt]ile|[Aa]lign|[Ss]pill", cause):
        return None
    setter = "set_cube_tile_shapes" if "MEM_L" in cause else "set_vec_tile_shapes"
    lines, first = inspect.getsourcelines(code)
    return next((f"{code.co_filename}:{first + i}" for i, text in enumerate(lines) if setter in text), None)
