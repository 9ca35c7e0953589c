"""Reads the C++ that PyPTO generates for the chip.

Each kind of task gets one file. It declares tiles at fixed addresses, and then calls one tile operation on each line.
"""

import dataclasses
import functools
import json
import math
import operator
import re
from pathlib import Path
from typing import Any, NamedTuple

from tilebook.errors import UnsupportedError
from tilebook.tiling import chip

# PyPTO's C++ element types that we name otherwise. The integers only lose their `_t`.
_DTYPES = {"float": "fp32", "half": "fp16", "bfloat16_t": "bf16"}
_TYPE = re.compile(r"using (\w+) = TileTensor<(?:__gm__ )?(\w+), \w+(?:<([\d, ]+)>)?, Hardware::(\w+)>")
_TILE = re.compile(r"^(\w+TileTensor\w+) (\w+)\((.*)", re.MULTILINE)
_POINTER = re.compile(r"^(\w+) (?:__\w+__ )?\*(([A-Z0-9]+)_S\d+_E(\d+)(?:_T)?) =", re.MULTILINE)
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
    held_bytes: int = 0  # in a task that spills: the most that is made before a reduction over tiles and used after it

    @property
    def spills(self) -> int:
        """How many tiles the code stores to memory for want of room, counting each kind of task once."""
        return sum(instruction.operands[0].spilled for instruction in self.instructions if instruction.operands)


def sources(folder: Path) -> list[str]:
    """The text of each kind of task, in a fixed order."""
    return [path.read_text(errors="replace") for path in sorted(folder.glob("*/kernel_aicore/*.cpp"))]


def task_hash(source: str) -> str:
    if not (found := re.search(r"funcHash: (\d+)", source)):
        raise unreadable("a task's hash")
    return found[1]


def unreadable(what: str) -> UnsupportedError:
    """Carrying on would give a figure of 0, or pass code that no rule has seen."""
    return UnsupportedError(
        f"tilebook cannot find {what} in what this PyPTO generated. `tilebook doctor` shows which PyPTO that is, and "
        "`--run_mode emu` does without its code."
    )


def read(folder: Path) -> DeviceCode:
    """The code in the output folder of a compile that went through all passes."""
    tasks = list(map(parse, sources(folder)))
    instructions = [instruction for task in tasks for instruction in task.instructions]
    return DeviceCode(
        instructions,
        max((task.buffer_bytes for task in tasks), default=0),
        max((task.live_bytes for task in tasks), default=0),
        max((task.held_bytes for task in tasks), default=0),
    )


def parse(source: str) -> DeviceCode:
    """The code of one generated file."""
    types = {
        alias: Operand(_dtype(element), memory, tuple(map(int, re.findall(r"\d+", sizes))))
        for alias, element, sizes, memory in _TYPE.findall(source)
    }
    pointers = _POINTER.findall(source)  # a few older operations take these in place of tiles
    tiles = {name: Operand(_dtype(element), memory) for element, name, memory, _ in pointers}
    declared = _TILE.findall(source)
    if len(declared) < len(re.findall(r"(?m)^\w*TileTensor\w* ", source)) or any(t[0] not in types for t in declared):
        raise unreadable("the tiles' types")
    if len(pointers) < source.count("get_imm("):
        raise unreadable("the buffers' addresses")
    used = max((int(end) for *_, memory, end in pointers if memory == "UB"), default=0)
    # A reshape can go through the same memory. A tile is spilled only if two do not fit, and one of those is over half.
    is_roomy = 0 < used <= chip.UB_BYTES // 2
    tiles |= {
        name: types[alias]._replace(spilled="GMStackBase" in rest and not is_roomy) for alias, name, rest in declared
    }
    task = task_hash(source)
    instructions: list[Instruction] = []
    for name, template, arguments, unhandled in CALL.findall(source):
        options = re.findall(r"[\w:.-]+", re.sub(r"LastUse\dDim<[\d, ]*>", "", template))
        operands = tuple(tiles[word] for word in re.findall(r"\w+_\w+", arguments) if word in tiles)
        short = tuple(option.rpartition("::")[2] for option in options)
        at_run_time = bool(re.search(r"RUNTIME_|VALUE_|sym_", arguments))
        instructions.append(Instruction(name or unhandled, short, operands, at_run_time, task, len(instructions)))
    if declared and not any(each.operands for each in instructions):
        raise unreadable("the tile operations")
    spilled = _most_spilled(instructions)
    return DeviceCode(instructions, used, used + spilled, _most_held(source, tiles) if spilled else 0)


def _most_held(source: str, tiles: dict[str, Operand]) -> int:
    """The bytes that go into a reduction which joins several tiles, and are used again with its result. No order of
    the operations frees them in between, and no smaller tile makes them fewer."""
    # A tile is known by its address, as several names can stand for one.
    place = {name: found[0] for _, name, rest in _TILE.findall(source) if (found := re.search(r"UB_S\d+", rest))}
    holds: dict[str, int] = {}  # the value that is in each place, as an index into the lists below
    sizes: list[int] = []
    made_from: list[int] = []  # a bit for each value that this one depends on, itself included
    used_with: list[int] = []  # a bit for each value that a user of this one depends on
    reductions = []
    for name, _, arguments, _ in CALL.findall(source):
        if not (names := [word for word in re.findall(r"\w+_\w+", arguments) if word in tiles]):
            continue
        target, *others = (place.get(each, each) for each in names)
        read = [holds[each] for each in (others[:1] if name.startswith("TRow") else others) if each in holds]
        if read and any(tiles[each].spilled for each in names):  # it only moves
            holds[target] = read[0]
            continue
        holds[target] = value = len(sizes)
        sizes.append(tiles[names[0]].nbytes)
        made_from.append(functools.reduce(operator.or_, (made_from[each] for each in read), 1 << value))
        used_with.append(0)
        for each in read:
            used_with[each] |= made_from[value] ^ 1 << value
        if name.startswith("TPair"):
            reductions.append(value)
    return max(
        (
            sum(size for each, size in enumerate(sizes[:last]) if made_from[last] >> each & used_with[each] >> last & 1)
            for last in reductions
        ),
        default=0,
    )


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
