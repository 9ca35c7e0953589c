"""What an Atlas A2/A3 has instructions for: the dtypes, layouts and sizes that each of PyPTO's tile operations takes.

The rules are those of pto-isa 9.0 and 9.1, the headers that the device compiler builds PyPTO's code with. Most breaches
fail that compile. Some match no branch there and silently do nothing, or the wrong thing. PyPTO checks few of them.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tilebook.ascend.devicecode import Instruction, Operand
from tilebook.environment import versions
from tilebook.tiling.chip import ALIGN_BYTES

FLOATS = "fp32 fp16"
NUMBERS = f"{FLOATS} int32 int16"
WORDS = f"{NUMBERS} bf16 uint32 uint16"  # all of 2 or 4 bytes
NARROW = f"{WORDS} int8 uint8 bool"  # all of at most 4 bytes
STORED = f"{WORDS} int8 uint8 int64 uint64"


def _by_name(*rows: tuple[str, str]) -> dict[str, list[str]]:
    return {name: dtypes.split() for names, dtypes in rows for name in names.split()}


# The dtypes of an operation's result. Its operands have the same. A name that ends in S takes a scalar.
RESULTS = _by_name(
    ("TAdd TSub TMul TMax TMin TAddS TSubS TMulS TDivS TMaxS TMinS TReciprocal TRelu TTriUL TRange TCumSum", NUMBERS),
    ("TRowSumSingle TRowMaxSingle TRowMinSingle TRowProdSingle", NUMBERS),  # reductions along the last axis
    ("TRowSumLine TRowMaxLine TRowMinLine TRowProdLine", NUMBERS),  # along another
    ("TPairSum TPairMax TPairMin TPairProd", NUMBERS),  # across tiles
    ("TDiv TExp TLog TSqrt TRsqrt TAbs TLReLU TPRelu TExpandExpDif", FLOATS),
    ("TBitSort TMrgSort TTiledMrgSort TTwoTileMrgSort", "fp32"),  # PyPTO takes a sorted pair for two elements
    ("TMod TModS TCeil TFloor TTrunc Trowsumsinglecombine Trowmaxsinglecombine", "fp32"),
    ("TRemainder TRemainderS TRemainderRS TPow", "fp32 int32"),
    ("TSign", f"{NUMBERS} int8"),
    ("TBitwiseAnd", "int16 uint16 int8 uint8 bool fp16"),
    ("TBitwiseOr TBitwiseXor TBitwiseNot", "int16 uint16 int8 uint8 bool"),
    ("TBitwiseAndS TBitwiseOrS TBitwiseXorS TBitrshift TBitlshift TSBitrshift TSBitlshift", "int16 uint16"),
    ("TBitrshiftS TBitlshiftS", "int32 int16 uint32 uint16"),
    ("TVecDup TWhereTT TWhereTS TWhereST TWhereSS TgatherElement TCopysign", WORDS),
    ("THypot", f"{NUMBERS} bf16 int64"),
    ("TTrans TPad TFillPad Tbrcb", NARROW),
    ("TLoad TStore TIndexPut", f"{STORED} bool"),
    ("TTransMoveIn TTransMoveOut Tgather TgatherInUB TGatherInL1 TIndexOutcast", STORED),
    ("TIndexAdd", NUMBERS),
)
# What pto-isa 9.1 takes as well.
WIDER_IN_9_1 = _by_name(("TBitwiseAnd TBitwiseOr TBitwiseNot", "int32 uint32"))
# TIsFinite, TOneHot, TGcd, the scatters and what 9.1 added take every dtype that PyPTO's front end lets through.
# The dtypes of the operands, for operations whose result has another.
SOURCES = _by_name(
    ("TCompare", f"{FLOATS} int32"),
    ("TLogicalNot", f"{FLOATS} int8 uint8 bool"),
    ("TLogicalAnd", f"{NUMBERS} int8 uint8 bool"),
    ("TSignbit", f"{NUMBERS} bf16 int8 uint8 bool"),
    ("TExp2 TExpm1 TRound", f"{NUMBERS} bf16"),
)
CASTS = _by_name(
    ("fp32", "fp32 fp16 bf16 int64 int32 int16"),
    ("fp16", "fp32 int32 int16 int8 uint8 bool"),
    ("bf16", "fp32 int32"),
    ("int64", "fp32 int32"),
    ("int32", "fp32 fp16 int64 int16"),
    ("int16", FLOATS),
    ("int8 uint8 bool", "fp16"),
)
SUMS = {"fp32": "fp32", "fp16": "fp32", "bf16": "fp32", "int8": "int32"}  # a matmul's operands, and what it adds up in
LOADED_ROWS = 4095
FRACTAL = 16  # the cube works on blocks of 16 rows by 32 bytes
# These belong to later chips, or PyPTO's own headers lack them.
ABSENT = (
    *("MatmulMX", "TLoadAMX", "TLoadBMX", "TExtractMX", "TMoveND2NZ", "TLoadConv", "TStoreConv", "TLog1p"),
    *("TCopyUB2L1", "TCopyL0C2UB", "TInterleave", "TDeInterleave", "TQuantMX", "TRadixSelect", "TUniform"),
    *("TOnlineSoftmax", "TOnlineSoftmaxUpdate"),
)
# These walk their tiles one element at a time, so any width will do.
_BY_ELEMENT = ("TGcd", "TGcdS", "TscatterElementS", "TRange")


class Breach(NamedTuple):
    instruction: Instruction
    problem: str
    fix: str


def breaches(instructions: list[Instruction]) -> Iterator[Breach]:
    """Every way in which the instructions ask for what the chip lacks."""
    on_cube = {each.task for each in instructions if each.name == "TMatmul"}
    for instruction in instructions:
        if instruction.task in on_cube and any(operand.memory == "UB" for operand in instruction.operands):
            fix = "end the sg_set_scope round the matmul, or read its result through a pypto.view before the scope."
            yield Breach(instruction, "it shares a task with a matmul, but a cube core has no vector unit", fix)
    for instruction in dict.fromkeys(instructions):
        name = versions.require_tried().renamed.get(instruction.name, instruction.name)
        for rule in _existence, _dtypes, _cast, _column_operand, _comparison, _older_reduction, _vector_sizes, _cube:
            for problem, fix in rule(dataclasses.replace(instruction, name=name)):
                yield Breach(instruction, problem, fix)


Findings = Iterator[tuple[str, str]]  # each is a problem and its fix


def _is_isa_9_0() -> bool:
    return versions.require_tried().isa == "9.0"


def _only_copies(instruction: Instruction) -> bool:
    """Whether this is a broadcast along the axes before the last two."""
    return instruction.name == "TExpand" and max(map(int, instruction.options)) < versions.require_tried().last_axis - 1


def _existence(instruction: Instruction) -> Findings:
    if instruction.name in ABSENT or instruction.name.startswith("CAN NOT HANDLE"):
        yield "the chip has no such operation", "build it from other operations."


def _dtypes(instruction: Instruction) -> Findings:
    name, operands = instruction.name, instruction.operands
    if name in RESULTS and operands:
        yield from _one_of(operands[0], RESULTS[name] + ([] if _is_isa_9_0() else WIDER_IN_9_1.get(name, [])))
    elif name in SOURCES:
        yield from _one_of(operands[-1 if name in ("TExp2", "TExpm1", "TRound") else 1], SOURCES[name])
    elif name == "TExpand" and not _only_copies(instruction):
        yield from _one_of(operands[0], NARROW.split())
    if name == "TIndexPut" and instruction.options[0] == "1":
        yield from _one_of(operands[0], f"{NUMBERS} bf16 int8".split(), " with accumulate=True")
    if name in ("TExtract", "TExtractSingle", "TGatherMask") and {operand.memory for operand in operands} == {"UB"}:
        yield from _one_of(operands[1], WORDS.split())  # these pick values or indices out of sorted pairs
        if operands[0].itemsize != operands[1].itemsize:
            yield f"the chip cannot pick {operands[0].dtype} out of {operands[1].dtype}", "cast to fp32 first."


def _one_of(operand: Operand, allowed: list[str], case: str = "") -> Findings:
    if operand.dtype not in allowed:
        route = next(filter(None, (_route(operand.dtype, dtype) for dtype in allowed)), None)
        fix = f"cast to {', then to '.join(route)} first." if route else f"use {allowed[0]}."
        yield f"the chip has it{case} for {_listed(allowed)}, but not for {operand.dtype}", fix


def _cast(instruction: Instruction) -> Findings:
    if instruction.name == "TCast":
        result, source = (operand.dtype for operand in instruction.operands[:2])
        if result not in CASTS.get(source, ()):
            *steps, _ = _route(source, result) or [""]
            fix = f"go through {' and then '.join(steps)}." if steps else "use other dtypes."
            yield f"the chip has no cast from {source} to {result}", "leave it out." if source == result else fix


def _route(source: str, target: str) -> list[str] | None:
    """The dtypes to cast to, one after another."""
    for between in [], ["fp32"], ["fp16"], ["fp32", "fp16"], ["fp16", "fp32"]:
        path = [source, *between, target]
        if all(second in CASTS.get(first, ()) for first, second in itertools.pairwise(path)):
            return path[1:]
    return None


def _column_operand(instruction: Instruction) -> Findings:
    """Under combine_axis, an [n, 1] operand is not widened first, and the operation becomes another instruction.

    In 9.1, which marks such an operand in another way, that one takes the same dtypes as the plain one.
    """
    if {"LEFT_OPERAND", "RIGHT_OPERAND"} & {*instruction.options}:
        for problem, _ in _one_of(instruction.operands[0], FLOATS.split(), " with an [n, 1] operand"):
            yield problem, "widen that operand with pypto.expand_clone first, or turn combine_axis off."


def _comparison(instruction: Instruction) -> Findings:
    if instruction.name == "TCompare" and instruction.operands[1].dtype == "int32" and instruction.options[0] != "0":
        yield (
            "for int32 the chip tests equality, whichever comparison is asked for",
            "cast to fp32 first, which is exact up to 2^24.",
        )
    # With two tensors, these have four tiles: the result, the operands and a scratch tile.
    if instruction.name in ("TCompare", "THypot") and len(instruction.operands) == 4 and _is_isa_9_0():
        left, right = ([*operand.shape] for operand in instruction.operands[1:3])
        if left != right:
            fix = "compare their difference with 0.0, or give each a tile of its own first, as with `x * 1.0`."
            yield f"both operands must lie in tiles of one shape, but these lie in {left} and {right}", fix


def _older_reduction(instruction: Instruction) -> Findings:
    """force_combine_axis brings these. Their sizes are template arguments."""
    if instruction.name.endswith("singlecombine"):
        rows, columns, pitch = (int(instruction.options[index]) for index in (3, 4, 10))
        repeats = rows * columns // 64 if columns in (8, 256, 512, 1024) else rows
        if columns != pitch or repeats > 255:
            problem = f"under force_combine_axis the chip cannot reduce [{rows}, {columns}] in rows of {pitch}"
            yield problem, "use combine_axis instead."


def _vector_sizes(instruction: Instruction) -> Findings:
    tiles = [operand for operand in instruction.operands if operand.memory == "UB" and operand.shape]
    if instruction.name == "TLoad" and tiles and (1, *tiles[0].shape)[-2] > LOADED_ROWS:
        yield f"a load takes at most {LOADED_ROWS:,} rows, but the tile is {[*tiles[0].shape]}", "use fewer rows."
    copies = _only_copies(instruction)
    if instruction.name in ("TPad", "TFillPad") or copies:
        result, source = (tile.shape[-1:] if copies else tile.shape[-2:] for tile in tiles[:2])
        if any(have > room for have, room in zip(source, result, strict=False)):
            problem = f"its result {[*result]} must cover its operand, which lies in a tile of {[*source]}"
            yield problem, "give a slice a tile of its own first, as with `x[:, a:b] * 1.0`."
    if instruction.name in _BY_ELEMENT:
        return
    for tile in tiles[:2]:
        *_, rows, columns = 1, *tile.shape
        # A reduction can leave, and a broadcast take, a lone column. It is stored as if it were a row.
        is_column = columns == 1 and re.fullmatch(r"TRow\w+Single|Tbrcb", instruction.name)
        if (rows if is_column else columns) * tile.itemsize % ALIGN_BYTES:
            axis = "rows" if is_column else "last axis"
            yield (
                f"the {axis} of its {tile.dtype} tile {[*tile.shape]} must take a multiple of {ALIGN_BYTES} bytes",
                f"make the vector tile's {axis} a multiple of {ALIGN_BYTES // tile.itemsize}.",
            )


def _cube(instruction: Instruction) -> Findings:
    name, operands = instruction.name, instruction.operands
    memories = [operand.memory for operand in operands[:2]]
    if name == "TMatmul":
        result, left, right, *bias = operands
        if left.dtype != right.dtype or SUMS.get(left.dtype) != result.dtype:
            yield (
                f"the cube cannot multiply {left.dtype} by {right.dtype} into {result.dtype}",
                "multiply two fp16, bf16 or fp32 operands into a float, or two int8 operands into int32.",
            )
        elif bias and bias[0].dtype != result.dtype:
            yield f"it adds up in {result.dtype}, but the bias is {bias[0].dtype}", f"pass a {result.dtype} bias."
        yield from _multiples(result, FRACTAL, FRACTAL)
    elif name == "TExtract" and memories in (["L0A", "L1"], ["L0B", "L1"]):
        target, source = operands[:2]
        yield from _one_of(source, list(SUMS))
        block = FRACTAL, ALIGN_BYTES // source.itemsize
        is_turned = (target.memory == "L0A") == (instruction.options[0] == "1")  # on its way, in square blocks
        yield from _multiples(source, *((max(block),) * 2 if is_turned else block))
        yield from _multiples(target, *(block if target.memory == "L0A" else block[::-1]))
    elif name == "TExtract" and memories[0] == "BIAS":
        target, source = operands[:2]
        if (source.dtype, target.dtype) not in (("fp32", "fp32"), ("fp16", "fp32"), ("int32", "int32")):
            yield f"the cube takes no {source.dtype} bias here", "pass a bias in fp32, or in int32 for int8 operands."
        yield from _multiples(target, 1, 2 * ALIGN_BYTES // source.itemsize)
    elif memories[1:] == ["L0C"] and name in ("TStore", "TExtract"):
        target, source = operands[:2]
        allowed = {"fp32": "fp16 bf16 fp32", "int32": "fp16 int32"}.get(source.dtype, "").split()
        if target.dtype not in allowed or (target.memory == "L1" and target.itemsize > 2):
            problem = f"the cube cannot write its {source.dtype} sums as {target.dtype}"
            yield problem, f"pass out_dtype {source.dtype}, and cast the result."


def _multiples(tile: Operand, *units: int) -> Findings:
    if any(size % unit for size, unit in zip(tile.shape[-2:], units, strict=False)):
        problem = f"a {tile.dtype} tile in {tile.memory} must be a multiple of {[*units]}, but it is {[*tile.shape]}"
        yield problem, f"make the cube tiles' sizes multiples of {max(units)}."


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
