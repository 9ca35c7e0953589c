"""The sim mode: what one kernel call goes through, from emu's faults to the chip's rules and the values."""

import collections
import hashlib
from typing import Any, NamedTuple

import torch

from tilebook.ascend import devicecode, diagnosis, interpreter, private, rules, verifier
from tilebook.ascend.compiler import Compiled, KernelCall, compiled
from tilebook.ascend.verifier import Values
from tilebook.errors import KernelError, UnsupportedError

# The interpreter copies whole tensors in every loop iteration, so its time and memory grow quadratically.
INTERPRETER_ELEMENTS = 2**22
TOO_BIG_NOTE = "compiled by PyPTO; values from emu"


class _Passed(NamedTuple):
    """A call that has been through the whole compiler."""

    code: devicecode.DeviceCode
    notes: list[str]


_passed: dict[tuple[Any, ...], _Passed] = {}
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
    code, earlier = _compile(call)
    return notes + earlier + ([f"warning: {diagnosis.spilling(call.code, code)}"] if code.spills else [])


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
        unlike = next(filter(None, map(interpreter.unlike_the_chip, _compile(call).code.instructions)), None)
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


def _compile(call: KernelCall) -> _Passed:
    if call.key() not in _passed:
        with compiled(call) as result:
            _passed[call.key()] = _Passed(_check_device_code(call, result), [])
    return _passed[call.key()]


def _interpret(call: KernelCall, before_scheduling: bool = False) -> Values:
    """The interpreter's values. The first call of a kind also goes through every pass."""
    if call.key() in _passed:
        return _first_graph_values(call)
    with compiled(call, raising=_NoValuesError, interpret=True, before_scheduling=before_scheduling) as result:
        code = _check_device_code(call, result)
        if not before_scheduling and verifier.stopped_at_a_spill(result):
            return _interpret(call, before_scheduling=True)
        notes = verifier.require_agreement(call, result, code)
        values = verifier.values(call, result)
    _passed[call.key()] = _Passed(code, notes)
    return values


def _first_graph_values(call: KernelCall) -> Values:
    with compiled(call, raising=_NoValuesError, interpret=True, all_passes=False) as result:
        return verifier.values(call, result)


def _check_device_code(call: KernelCall, result: Compiled) -> devicecode.DeviceCode:
    code = devicecode.read(result.folder)
    if not code.instructions:
        raise KernelError(f"{diagnosis.place(call.code)}: PyPTO generated no device code. Does it write any output?")
    if breach := next(rules.breaches(code.instructions), None):
        line = devicecode.source_line(result.folder, breach.instruction)
        raise KernelError(diagnosis.breaking(call.code, line, breach))
    return code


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
