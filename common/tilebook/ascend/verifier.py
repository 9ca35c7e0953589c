"""Reads what PyPTO's pass verifier left: the first graph's values, and whether the graph after tiling gave the same."""

import re

import torch

from tilebook.ascend import diagnosis
from tilebook.ascend.compiler import Compiled, KernelCall
from tilebook.ascend.devicecode import DeviceCode
from tilebook.errors import KernelError

Values = list[torch.Tensor]  # for each tensor argument, one row of bytes for each element

# After tiling the interpreter stops at these operations, however right the kernel is.
_CANNOT_RUN = "EXP2 SIGN SIGNBIT ISFINITE BITWISEXORS EXPANDEXPDIF TRIUL INDEX_PUT BRCB".split()  # noqa: SIM905
_STOP = re.compile(r"VerifyPass failed for .*?\): (?:\d+, \d+, \d+, )?(.*)(?:(?:\n.*){1,6}?\n<\S+> = .*\n(.*))?")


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
    return bool(re.search(r"= !\d+ TILE_COPY_IN.*#workspace_base_offset", result.log))


def require_agreement(call: KernelCall, result: Compiled, code: DeviceCode) -> list[str]:
    """PyPTO only logs this verdict, and silence is no pass. Returns a note if the interpreter cannot give one."""
    text = result.log + "".join(path.read_text() for path in result.folder.glob("*/verify_*/verify_exception.log"))
    verdicts = set(re.findall(r"_Pass_\d+_\w+ Verify for .* result (PASS|FAILED)", text))
    stops = {stop: _excuse(stop, code) for stop in (": ".join(filter(None, each)) for each in _STOP.findall(text))}
    excuse = next(filter(None, stops.values()), None)
    if unexcused := [stop for stop in stops if not stops[stop]]:
        problem = f"PyPTO could not interpret the graph after tiling: {unexcused[0]}"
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
    raise KernelError(f"{diagnosis.place(call.code)}: {problem}")


def _unchecked(what: str) -> list[str]:
    return [f"the graph after tiling was not checked: PyPTO's interpreter cannot run {what} there"]


def _excuse(stop: str, code: DeviceCode) -> str | None:
    """What the interpreter lacks, if that is why it stopped."""
    if (operation := stop.partition("OpError")[0]) in _CANNOT_RUN:
        return operation
    if "must match the size" in stop and any("LEFT_OPERAND" in each.options for each in code.instructions):
        return "an [n, 1] left operand under combine_axis"
    return None


def _may_skip_slots(call: KernelCall, code: DeviceCode) -> bool:
    """At a negative slot the interpreter drops the rest of a scatter_update, which is less once that is tiled."""
    indices = (tensor for tensor in call.tensors if tensor.dtype in (torch.int32, torch.int64))
    return any(each.name == "TIndexOutcast" for each in code.instructions) and any(t.min() < 0 for t in indices)
