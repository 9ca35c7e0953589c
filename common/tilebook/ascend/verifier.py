"""Reads what PyPTO's pass verifier left: the first graph's values, and whether the graph after tiling gave the same."""

import re
from typing import NamedTuple

import torch

from tilebook.ascend import diagnosis
from tilebook.ascend.compiler import Compiled, KernelCall
from tilebook.ascend.devicecode import DeviceCode
from tilebook.errors import KernelError

Values = list[torch.Tensor]  # for each tensor argument, one row of bytes for each element

# After tiling the interpreter stops at these operations, however right the kernel is.
_CANNOT_RUN = "EXP2 SIGN SIGNBIT ISFINITE BITWISEXORS EXPANDEXPDIF TRIUL INDEX_PUT BRCB".split()  # noqa: SIM905


class _Stop(NamedTuple):
    """An error of the interpreter's in the graph after tiling."""

    operation: str
    cause: str
    line: str | None

    @classmethod
    def of(cls, record: str) -> "_Stop":
        if found := re.search(r"^<.*> = (\w+) .*\n?(.*)", record, re.MULTILINE):
            place = re.search(r"filename: (.+)\nlineno: ([1-9]\d*)", record)
            return cls(found[1], f"{found[1]}: {diagnosis.tidy(found[2])}", place and f"{place[1]}:{place[2]}")
        return cls("", diagnosis.tidy(record.partition("\n")[2]), None)


def values(call: KernelCall, result: Compiled) -> Values:
    found = []
    for index, tensor in enumerate(call.tensors):
        dumps = sorted(result.folder.glob(f"*/verify_*/tensor_graph/tensor_graph~{index}~[0-9]*.data"))
        data = bytearray(dumps[-1].read_bytes()) if dumps else bytearray()
        if not data or len(data) != tensor.nbytes:
            raise KernelError(
                f"{diagnosis.place(call.code)}: PyPTO's interpreter gave no values of shape {list(tensor.shape)} for "
                f"`{call.code.co_varnames[index]}`. Check that what is written to it has its shape and dtype."
            )
        found.append(torch.frombuffer(data, dtype=torch.uint8).view(-1, tensor.element_size()))
    return found


def stopped_at_a_spill(result: Compiled) -> bool:
    """It cannot read back a spilled tile of unaligned width. The graph before scheduling has none."""
    return bool(re.search(r"= !\d+ TILE_COPY_IN.*#workspace_base_offset", _verdicts(result)))


def require_agreement(call: KernelCall, result: Compiled, code: DeviceCode) -> list[str]:
    """PyPTO only logs this verdict, and silence is no pass. Returns a note if the interpreter cannot give one."""
    text, line = _verdicts(result), None
    verdicts = set(re.findall(r"_Pass_\d+_\w+ Verify for .* result (PASS|FAILED)", text))
    stops = {stop: _excuse(stop, code) for stop in map(_Stop.of, text.split("[VERIFY] Pass_")[1:])}
    excuse = next(filter(None, stops.values()), None)
    if stop := next((stop for stop in stops if not stops[stop]), None):
        problem, line = f"PyPTO could not interpret the graph after tiling, at {stop.cause}", stop.line
    elif "FAILED" in verdicts and _may_skip_slots(call, code):
        return _unchecked("scatter_update with a negative slot")
    elif "FAILED" in verdicts:
        problem = "the graph after tiling gives other values than the source. Look at its tile and valid shapes."
    elif excuse:
        return _unchecked(excuse)
    elif not verdicts:
        problem = "PyPTO gave no verdict on the graph after tiling. Does the kernel write any output?"
    else:
        return []
    raise KernelError(f"{diagnosis.place(call.code, line)}: {problem}")


def _verdicts(result: Compiled) -> str:
    return "".join(path.read_text(errors="replace") for path in result.folder.glob("*/verify_*/verify_exception.log"))


def _unchecked(what: str) -> list[str]:
    return [f"the graph after tiling was not checked: PyPTO's interpreter cannot run {what} there"]


def _excuse(stop: _Stop, code: DeviceCode) -> str | None:
    """What the interpreter lacks, if that is why it stopped."""
    if stop.operation in _CANNOT_RUN:
        return stop.operation
    if "must match the size" in stop.cause and any("LEFT_OPERAND" in each.options for each in code.instructions):
        return "an [n, 1] left operand under combine_axis"
    return None


def _may_skip_slots(call: KernelCall, code: DeviceCode) -> bool:
    """At a negative slot the interpreter drops the rest of a scatter_update, which is less once that is tiled."""
    indices = (tensor for tensor in call.tensors if tensor.dtype in (torch.int32, torch.int64))
    return any(each.name == "TIndexOutcast" for each in code.instructions) and any(t.min() < 0 for t in indices)
