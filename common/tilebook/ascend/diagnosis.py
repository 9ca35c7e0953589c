"""Turns PyPTO's exception chains, C++ stacks and logs into one message: the kernel's line, the cause and the fix."""

import inspect
import linecache
import re
import traceback
from types import CodeType
from typing import NamedTuple

from tilebook.ascend.devicecode import DeviceCode
from tilebook.tiling import chip

_NOT_THE_USERS = ("pypto.", "tilebook.", "contextlib.")
_HINTS = {
    r"exceeds MEM_UB|[Ss]pill": "Make the vector tile smaller: the buffer holds all its live fp32 temporaries too.",
    r"opSequenceAfterOOO": "The cost model fails on some graphs that spill. Try a smaller vector tile.",
    r"exceeds MEM_L": "Make the cube tiles smaller.",
    r"tile shape not set": "Call pypto.set_vec_tile_shapes before the first vector operation.",
    r"unsupported type, dstDtypeStr": "pypto.full, zeros and ones make fp32, fp16, bf16 and int32 only. Cast after.",
    r"expand one axis": "Broadcast along one axis at a time.",
    r"dtype of input tensors": "Bring both operands to one dtype with pypto.cast.",
    r"[Aa]lign": "Make the tile's last axis a multiple of 32 bytes.",
}


class Failure(NamedTuple):
    cause: str
    line: str | None = None  # as file:line

    @classmethod
    def of(cls, error: BaseException, code: CodeType, unrelated: BaseException | None = None) -> "Failure":
        """PyPTO raises again at each level while it unwinds. The first exception is the one that tells, unless it is
        the `unrelated` one that was being handled when the compile began."""
        while (earlier := error.__cause__ or error.__context__) and earlier is not unrelated:
            error = earlier
        node = getattr(error, "node", None)  # the parser's own errors carry the syntax that it refused
        text = str(error) if isinstance(error, RuntimeError) or node else f"{type(error).__name__}: {error}"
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
    text = re.sub(r"(?im)err_?code: \w+[!,]|^\S+\.so\S*\(.*$|\x1b\[\d+m", "", text)
    return " ".join(text.split()).rstrip("!. ") + "."


def place(code: CodeType, line: str | None = None) -> str:
    return f"{line or f'{code.co_filename}:{code.co_firstlineno}'}: in {code.co_name}"


def explain(code: CodeType, failure: Failure, log: str) -> str:
    cause, line = failure
    logged = re.search(r"^\[ERROR\].*?\[PASS\]:(?:\[[\w.]+\]:)?(.+)", log, re.MULTILINE)
    if logged and "Run pass failed" in cause:
        cause = tidy(logged[1])
    elif "crashed" in cause and (uncaught := re.search(r"Caught exception: '((?s:.*?), func \w+, file .*)", log)):
        cause = f"PyPTO could not generate device code: {tidy(uncaught[1])}"  # its code generator exits on an error
    hint = "".join(f" {fix}" for pattern, fix in _HINTS.items() if re.search(pattern, cause))
    # The passes name no source line. A tile's fault is that of its setter.
    return f"{place(code, line or _tile_line(code, cause))}: {cause}{hint}{_overflow(log)}"


def at_instruction(code: CodeType, line: str | None, instruction: str, problem: str, fix: str) -> str:
    """The error for a fault in the generated code."""
    file, _, number = (line or ":0").rpartition(":")
    source = linecache.getline(file, int(number)).strip()
    problem = f"{place(code, line)}: this becomes {instruction} in the device code, and {problem}."
    return "\n".join(filter(None, [problem, source and f"    {source}", f"Fix: {fix}"]))


def spilling(code: CodeType, device: DeviceCode) -> str:
    """The warning for generated code that spills."""
    count = f"the generated code spills {device.spills} tile{'s' * (device.spills > 1)} to memory"
    if device.live_bytes == device.buffer_bytes:  # nothing left a vector core
        full = f"a cube core's L1 buffer of {chip.L1_BYTES:,} bytes is full"
        return f"{place(code, _tile_line(code, 'MEM_L1'))}: {full}, so {count}. Make the cube tiles smaller."
    full = f"{place(code, _tile_line(code, 'MEM_UB'))}: the buffer is full, so {count}."
    # Only the rest shrinks with the tile. Beside so large a block, tiles that fit are slower than the spill.
    held = device.held_bytes if device.held_bytes >= chip.UB_BYTES // 2 else 0
    if held and device.live_bytes - held <= chip.UB_BYTES:
        return (
            f"{full} The block stays live across its reduction, with {held:,} of the buffer's {chip.UB_BYTES:,} bytes, "
            "so no smaller tile will help. Take all its sums in one pass, and then load it again through a second "
            "parameter that gets the same tensor, as docs/tuning.md shows."
        )
    return (
        f"{full} A task keeps up to {device.live_bytes:,} bytes live, and the buffer holds {chip.UB_BYTES:,}"
        f"{_shrink(device.live_bytes - held, chip.UB_BYTES)}, or merge fewer tiles into a task."
    )


def _overflow(log: str) -> str:
    """The figures of a buffer that the scheduler could not make room in."""
    if found := re.search(r"size ?\[(\d+)\] exceeds MEM_\w+ size ?\[(\d+)\]", log):
        needed, size = int(found[1]), int(found[2])
    elif found := re.search(r"Spill failed memoryType: MEM_UB(?s:.*?)need buffer size: (\d+)((?s:.*))", log):
        held = dict(re.findall(r"Tensor ?\[(\d+)\], size:(\d+)", found[2]))
        needed, size = int(found[1]) + sum(map(int, held.values())), chip.UB_BYTES
    else:
        return ""
    return f" One step needs {needed:,} bytes, and the buffer holds {size:,}{_shrink(needed, size)} or less."


def _shrink(needed: int, size: int) -> str:
    """A tenth is left spare, since tiles of different sizes leave gaps between them."""
    gaps = "" if needed > size else ", but not in one piece"
    return f"{gaps}. Shrink the tile to {max(1, 90 * size // max(needed, size))}% of its elements"


def _tile_line(code: CodeType, cause: str) -> str | None:
    if not re.search(r"MEM_|[Tt]ile|[Aa]lign|[Ss]pill", cause):
        return None
    setter = "set_cube_tile_shapes" if "MEM_L" in cause else "set_vec_tile_shapes"
    lines, first = inspect.getsourcelines(code)
    return next((f"{code.co_filename}:{first + i}" for i, text in enumerate(lines) if setter in text), None)
