"""Reads the C++ that PyPTO generates for the chip.

Each kind of task gets one file. It declares tiles at fixed addresses, and then calls one tile operation on each line.
"""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

# PyPTO's C++ element types that we name otherwise. The integers only lose their `_t`.
_DTYPES = {"float": "fp32", "half": "fp16", "bfloat16_t": "bf16"}
_TYPE = re.compile(r"using (\w+) = TileTensor<(?:__gm__ )?(\w+), \w+(?:<([\d, ]+)>)?, Hardware::(\w+)>")
_TILE = re.compile(r"^(\w+TileTensor\w+) (\w+)\((.*)", re.MULTILINE)
_POINTER = re.compile(r"^(\w+) __\w+__ \*(([A-Z0-9]+)_S\d+_E(\d+)) =", re.MULTILINE)
CALL = re.compile(r"^(?:TileOp::)?([A-Z][\w:]*)(?:<(.*?)>)?\((.*)\);$|^(CAN NOT HANDLE OP: [A-Z_0-9]+)", re.MULTILINE)
# The operations of PyPTO's last graph that become no call of a tile operation.
_SILENT = re.compile(r"VIEW|ASSEMBLE|RESHAPE|\w+_ALLOC|BIND_TENSOR|NOP|HUB|PHASE\d|(CV_)?SYNC_\w+|BAR\.\w+")


class Operand(NamedTuple):
    dtype: str  # such as fp32, bf16, int8 or bool
    memory: str  # GM, UB, L1, L0A, L0B, L0C, BIAS or FIXBUF
    shape: tuple[int, ...] = ()  # with its padding; empty in GM, where sizes are known only at run time
    spilled: bool = False

    @property
    def itemsize(self) -> int:
        return int(bits[0]) // 8 if (bits := re.search(r"\d+", self.dtype)) else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One call of a tile operation. Two are equal if they differ only in where they stand."""

    name: str
    options: tuple[str, ...]  # its template arguments, such as a cast's rounding mode
    operands: tuple[Operand, ...]  # the tiles among its arguments; the result comes first
    has_runtime_scalar: bool = False  # whether another argument, such as an offset, is known only at run time
    task: str = dataclasses.field(default="", compare=False)
    index: int = dataclasses.field(default=0, compare=False)  # among its task's instructions


@dataclasses.dataclass
class DeviceCode:
    instructions: list[Instruction]  # those of each kind of task, once
    buffer_bytes: int  # the highest address that a task uses in a vector core's buffer
    live_bytes: int  # the most that a task would use there if it spilled nothing; an estimate from above

    @property
    def spills(self) -> int:
        """How many tiles the code stores to memory for want of room, counting each kind of task once."""
        return sum(instruction.operands[0].spilled for instruction in self.instructions if instruction.operands)


def sources(folder: Path) -> list[str]:
    """The text of each kind of task, in a fixed order."""
    return [path.read_text(errors="replace") for path in sorted(folder.glob("*/kernel_aicore/*.cpp"))]


def task_hash(source: str) -> str:
    return found[1] if (found := re.search(r"funcHash: (\d+)", source)) else ""


def read(folder: Path) -> DeviceCode:
    """The code in the output folder of a compile that went through all passes."""
    tasks = list(map(parse, sources(folder)))
    instructions = [instruction for task in tasks for instruction in task.instructions]
    return DeviceCode(
        instructions,
        max((task.buffer_bytes for task in tasks), default=0),
        max((task.live_bytes for task in tasks), default=0),
    )


def parse(source: str) -> DeviceCode:
    """The code of one generated file."""
    types = {
        alias: Operand(_dtype(element), memory, tuple(map(int, re.findall(r"\d+", sizes))))
        for alias, element, sizes, memory in _TYPE.findall(source)
    }
    pointers = _POINTER.findall(source)  # a few older operations take these in place of tiles
    tiles = {name: Operand(_dtype(element), memory) for element, name, memory, _ in pointers}
    tiles |= {name: types[alias]._replace(spilled="GMStackBase" in rest) for alias, name, rest in _TILE.findall(source)}
    task = task_hash(source)
    instructions: list[Instruction] = []
    for name, template, arguments, unhandled in CALL.findall(source):
        options = re.findall(r"[\w:.-]+", re.sub(r"LastUse\dDim<[\d, ]*>", "", template))
        operands = tuple(tiles[word] for word in re.findall(r"\w+_\w+", arguments) if word in tiles)
        short = tuple(option.rpartition("::")[2] for option in options)
        at_run_time = bool(re.search(r"RUNTIME_|VALUE_|sym_", arguments))
        instructions.append(Instruction(name or unhandled, short, operands, at_run_time, task, len(instructions)))
    used = max((int(end) for *_, memory, end in pointers if memory == "UB"), default=0)
    return DeviceCode(instructions, used, used + _most_spilled(instructions))


def _most_spilled(instructions: list[Instruction]) -> int:
    """The most bytes that wait in memory at once, taking each spilled tile to be loaded once."""
    waiting = most = 0
    for first, second, *_ in (each.operands for each in instructions if len(each.operands) > 1):
        if "UB" in (first.memory, second.memory):
            waiting = max(0, waiting + first.spilled * second.nbytes - second.spilled * first.nbytes)
            most = max(most, waiting)
    return most


def source_line(folder: Path, instruction: Instruction) -> str | None:
    """The kernel's line, as file:line. PyPTO's last graph has the lines, and lists a task's operations in order."""
    for path in folder.glob("*/program.json"):
        for function in json.loads(path.read_text(errors="replace"))["functions"]:
            if function["hash"] == instruction.task:
                operations = [op for op in function["operations"] if not _SILENT.fullmatch(op["opcode"])]
                if instruction.index < len(operations):
                    return _nearest_line(operations, instruction.index)
    return None


def _nearest_line(operations: list[dict[str, Any]], index: int) -> str | None:
    """What a pass added, such as a load, has no line. It takes that of the operation that it serves."""
    tensors = {*operations[index]["ioperands"], *operations[index]["ooperands"]}
    for op in operations[index:] + operations[:index][::-1]:
        if "line" in op and tensors & {*op["ioperands"], *op["ooperands"]}:
            return f"{op['file']}:{op['line']}"
    return None


def _dtype(element: str) -> str:
    return _DTYPES.get(element, element.removesuffix("_t"))
