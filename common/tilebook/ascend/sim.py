"""The sim mode: what one kernel call goes through, from emu's faults to the chip's rules and the values."""

import collections
import hashlib
import re
from typing import Any

import torch

from tilebook.ascend import devicecode, diagnosis, interpreter, private, rules
from tilebook.ascend.compiler import Compiled, KernelCall, compiled
from tilebook.errors import KernelError, UnsupportedError

# The interpreter copies whole tensors in every loop iteration, so its time and memory grow quadratically.
INTERPRETER_ELEMENTS = 2**22
TOO_BIG_NOTE = "compiled by PyPTO; values from emu"

Values = list[torch.Tensor]  # the bytes of each tensor argument after a call

_passed: dict[tuple[Any, ...], devicecode.DeviceCode] = {}  # of each call that has been through the whole compiler
_recent: collections.deque[tuple[tuple[Any, ...], Values]] = collections.deque(maxlen=8)


class _NoValuesError(KernelError):
    """The compile ended before the interpreter gave values. That may be the fault of either."""


def fits_interpreter(call: KernelCall) -> bool:
    return sum(tensor.numel() for tensor in call.tensors) <= INTERPRETER_ELEMENTS


def simulate(call: KernelCall, emulate: private.Handler) -> list[str]:
    """Check a call and write its values. Returns notes on how they were made.

    emu goes first, since it finds faults by line and at any size. Its values stand where the interpreter's cannot.
    """
    before = [_elements(tensor).clone() for tensor in call.tensors] if fits_interpreter(call) else []
    try:
        emulate(call.kernel, call.args, call.kwargs)
    except KernelError:
        raise
    except Exception as refusal:  # emu lacks an operation, or the kernel has a mistake that PyPTO can name
        if not before:
            _compile(call)
            raise
        _write(call, before)
        _write(call, _interpret(call))
        notes = [f"warning: emu could not look for faults in this call: {refusal}"]
    else:
        notes = _prefer_interpreter(call, before) if before else [TOO_BIG_NOTE]
    code = _compile(call)
    return [*notes, f"warning: {diagnosis.spilling(call.code, code)}"] if code.spills else notes


def _prefer_interpreter(call: KernelCall, before: Values) -> list[str]:
    """Replace emu's values with the interpreter's, or give a note on why not."""
    emulated = [_elements(tensor).clone() for tensor in call.tensors]
    # If emu ends with the same bytes as it did before, two calls differed only in what the kernel overwrites.
    outcome = call.key(), [hashlib.sha256(data.numpy().data).digest() for data in emulated]
    values = next((values for earlier, values in tuple(_recent) if earlier == outcome), None)
    _write(call, before)
    try:
        if values is None:
            _recent.append((outcome, values := _interpret(call)))
    except _NoValuesError as stop:
        reason = f"stopped at {stop}"
    else:
        unlike = next(filter(None, map(interpreter.unlike_the_chip, _compile(call).instructions)), None)
        if not unlike or all(map(torch.equal, values, emulated)):
            _write(call, values)
            return []
        reason = f"differs from the chip in {unlike}"
    _write(call, emulated)
    return [f"{TOO_BIG_NOTE}, as PyPTO's interpreter {reason}"]


def run_kernel(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Check a call and write its values with PyPTO alone, without emu."""
    call = _small_call(kernel, args, kwargs)
    _write(call, _interpret(call))


def interpret(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write a call's values from the tensor graph alone. Quicker, but it proves nothing about the tiles."""
    call = _small_call(kernel, args, kwargs)
    _write(call, _first_graph_values(call))


def _small_call(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    call = KernelCall(kernel, args, kwargs)
    if not fits_interpreter(call):
        raise UnsupportedError(
            f"{call.code.co_name}'s tensors hold {sum(t.numel() for t in call.tensors):,} elements, and PyPTO's "
            f"interpreter is too slow past {INTERPRETER_ELEMENTS:,}. Use a smaller shape, or `--run_mode emu`."
        )
    return call


def _compile(call: KernelCall) -> devicecode.DeviceCode:
    if call.key() not in _passed:
        with compiled(call) as result:
            _passed[call.key()] = _check_device_code(call, result)
    return _passed[call.key()]


def _interpret(call: KernelCall, before_scheduling: bool = False) -> Values:
    """The interpreter's values. The first call of a kind also goes through every pass."""
    if call.key() in _passed:
        return _first_graph_values(call)
    with compiled(call, raising=_NoValuesError, interpret=True, before_scheduling=before_scheduling) as result:
        code = _check_device_code(call, result)
        # The interpreter cannot read back a spilled tile of unaligned width, through no fault of the kernel.
        if not before_scheduling and re.search(r"= !\d+ TILE_COPY_IN.*#workspace_base_offset", result.log):
            return _interpret(call, before_scheduling=True)
        if not _may_skip_slots(call, code):
            _require_verdict(call, result)
        values = _dumped(call, result)
    _passed[call.key()] = code
    return values


def _first_graph_values(call: KernelCall) -> Values:
    with compiled(call, raising=_NoValuesError, interpret=True, all_passes=False) as result:
        return _dumped(call, result)


def _check_device_code(call: KernelCall, result: Compiled) -> devicecode.DeviceCode:
    code = devicecode.read(result.folder)
    if not code.instructions:
        raise KernelError(f"{diagnosis.place(call.code)}: PyPTO generated no device code. Does it write any output?")
    if breach := next(rules.breaches(code.instructions), None):
        line = devicecode.source_line(result.folder, breach.instruction)
        raise KernelError(diagnosis.breaking(call.code, line, breach))
    return code


def _may_skip_slots(call: KernelCall, code: devicecode.DeviceCode) -> bool:
    """At a negative slot the interpreter drops the rest of a scatter_update, which is less once that is tiled."""
    indices = (tensor for tensor in call.tensors if tensor.dtype in (torch.int32, torch.int64))
    return any(each.name == "TIndexOutcast" for each in code.instructions) and any(t.min() < 0 for t in indices)


def _require_verdict(call: KernelCall, result: Compiled) -> None:
    """PyPTO only logs this verdict. Silence is no pass: a PASS must be there, and no failure."""
    text = result.log + "".join(path.read_text() for path in result.folder.glob("*/verify_*/verify_exception.log"))
    verdicts = set(re.findall(r"_Pass_\d+_\w+ Verify for .* result (PASS|FAILED)", text))
    aborted = re.search(
        r"VerifyPass failed for .*?\): (?:\d+, \d+, \d+, )?(.*)(?:(?:\n.*){1,6}?\n<\S+> = .*\n(.*))?", text
    )
    if aborted:
        problem = f"PyPTO could not interpret the graph after tiling: {': '.join(filter(None, aborted.groups()))}"
    elif "FAILED" in verdicts:
        problem = "the graph after tiling gives other values than the source. Look at its tile and valid shapes."
    elif not verdicts:
        problem = "PyPTO gave no verdict on the graph after tiling. Does the kernel write any output?"
    else:
        return
    raise KernelError(f"{diagnosis.place(call.code)}: {problem}")


def _dumped(call: KernelCall, result: Compiled) -> Values:
    values = []
    for index, tensor in enumerate(call.tensors):
        dumps = sorted(result.folder.glob(f"*/verify_*/tensor_graph/tensor_graph~{index}~[0-9]*.data"))
        data = bytearray(dumps[-1].read_bytes()) if dumps else bytearray()
        if not data or len(data) != tensor.nbytes:
            raise KernelError(
                f"{diagnosis.place(call.code)}: PyPTO's interpreter gave no values of shape {list(tensor.shape)} for "
                f"`{call.code.co_varnames[index]}`. Check that what is written to it has its shape and dtype."
            )
        values.append(torch.frombuffer(data, dtype=torch.uint8).view(-1, tensor.element_size()))
    return values


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """A view with one row of bytes for each element."""
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).view(-1, tensor.element_size())


def _write(call: KernelCall, values: Values) -> None:
    """Arguments may share memory, so only the elements that differ are written."""
    pairs = [(_elements(tensor), new) for tensor, new in zip(call.tensors, values, strict=True)]
    changes = [(target, new, (new != target).any(1, True)) for target, new in pairs if not torch.equal(target, new)]
    for target, new, changed in changes:
        target.copy_(torch.where(changed, new, target))
