"""Words what the software chip found: the kernel's line, the cause and the fix."""

from pathlib import Path
from types import CodeType
from typing import NamedTuple

from tilebook.ascend import devicecode, diagnosis
from tilebook.errors import KernelError, TilebookError, UnsupportedError

_PYPTOS_OWN = "PyPTO chose this, so give it another tile shape, one tile to a block, or no sg_set_scope."
_ORDER = (
    "PyPTO orders only a read after a write, and only if the tensor's shape is static. For anything else, give the "
    "later loop submit_before_loop=True."
)
FIXES = {
    "outside": "give each view a valid_shape that ends within its tensor, keep indices in range, and end an "
    "unroll_list with 1. If a column is stored under combine_axis, turn that off.",
    "unwritten": "write all of a temporary tensor that is read, give operands one valid_shape, and keep the tile's "
    "height the same from one operation to the next. With a last axis of 1, turn combine_axis off.",
    "race": f"let each task write its own part. {_ORDER}",
    "temporary": "in PyPTO 0.2.0 all temporaries of symbolic shape lie at one address, so allocate them with torch and "
    f"pass them in. {_ORDER}",
    "buffer": "keep each index within its axis, and each view within the tile that it is taken from.",
    "alignment": "start each view of a tile at a multiple of 32 bytes, or take the view of the tensor in memory.",
    "shapes": "give both operands the same valid_shape.",
    "limit": "use a smaller tile, or lay the tensor out with shorter rows.",
    "hazard": _PYPTOS_OWN,
    "flag": _PYPTOS_OWN,
    "endless": "look for a size or valid_shape that can be negative or huge. TILEBOOK_COMPILE_SECONDS sets the limit, "
    "of which a task gets a tenth.",
}


class Finding(NamedTuple):
    kind: str  # one of FIXES, or "unsupported", or "scheduler"
    problem: str
    site: int = 0  # see build.Leaf; 0 for none
    other_site: int = 0


def error_for(finding: Finding, kernel: CodeType, code: devicecode.DeviceCode, folder: Path) -> TilebookError:
    def line_of(site: int) -> str | None:
        return devicecode.source_line(folder, code.instructions[site - 1]) if site else None

    line, problem = line_of(finding.site), finding.problem
    place = diagnosis.place(kernel, line)
    if finding.kind == "unsupported":
        return UnsupportedError(f"{place}: the software chip has no {problem}. `--run_mode emu` may check its values.")
    if finding.kind == "scheduler":
        return UnsupportedError(f"{diagnosis.place(kernel)}: PyPTO's scheduler failed on this host: {problem}.")
    if not finding.site:
        return KernelError(f"{place}: in the device code, {problem}.\nFix: {FIXES[finding.kind]}")
    if (other := line_of(finding.other_site)) and other != line:
        problem += f", at {other}"
    name = code.instructions[finding.site - 1].name
    return KernelError(diagnosis.at_instruction(kernel, line, name, problem, FIXES[finding.kind]))
