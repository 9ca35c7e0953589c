"""One kernel call on the software chip: PyPTO compiles and schedules it, and then its device code runs."""

import collections
import concurrent.futures
import dataclasses
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilebook.ascend import devicecode, diagnosis, private, rules
from tilebook.ascend.compiler import OUTPUT, KernelCall, compiled
from tilebook.ascend.worker import default_seconds
from tilebook.environment import versions
from tilebook.errors import KernelError, TilebookError, UnsupportedError
from tilebook.softchip import build, findings
from tilebook.softchip.memory import Memory
from tilebook.softchip.native import Chip

_REMEMBERED_LAUNCHES, _REMEMBERED_BYTES = 32, 2**30


class _Launch(NamedTuple):
    """Device code gives the same bytes every time, so a call that reads what an earlier one read need not run."""

    key: tuple[Any, ...]
    inputs: dict[int, bytes]  # a digest of each argument that it read
    memory: Memory
    code: devicecode.DeviceCode


_recent: collections.deque[_Launch] = collections.deque(maxlen=_REMEMBERED_LAUNCHES)
_recent_lock = threading.Lock()


def prepare() -> Path:
    """Build what every kernel needs, and return the library."""
    versions.require_tried()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        header = pool.submit(build.header)
        library = build.library()
    header.result()
    return library


def run(call: KernelCall, first: Callable[[], None] = lambda: None) -> devicecode.DeviceCode:
    """Write the call's values, or raise its first fault. Nothing that `first` writes to its tensors stays there."""
    if not all(isinstance(t, torch.Tensor) and t.is_cpu and t.is_contiguous() for t in call.tensors):
        first()  # which can say more
        raise KernelError(f"{diagnosis.place(call.code)}: in sim, a kernel takes contiguous tensors on the CPU.")
    memory = Memory(call.tensors, [index for index, each in enumerate(call.annotations) if private.is_nz(each)])
    with memory.file:
        first()
        key, digests = (*call.key(), *memory.places), memory.digests()
        for launch in tuple(_recent):
            if launch.key == key and all(digests[index] == digest for index, digest in launch.inputs.items()):
                memory.repeat_writes_of(launch.memory)
                break
        else:
            code, read = _run_anew(call, memory)
            _remember(launch := _Launch(key, {index: digests[index] for index in read}, memory, code))
    memory.copy_back()
    return launch.code


def _remember(launch: _Launch) -> None:
    with _recent_lock:
        _recent.append(launch)
        while sum(each.memory.size for each in _recent) > _REMEMBERED_BYTES:
            _recent.popleft()


def _run_anew(call: KernelCall, memory: Memory) -> tuple[devicecode.DeviceCode, list[int]]:
    library = prepare()
    shared = dataclasses.replace(call, args=(*memory.tensors(), *call.args[len(call.tensors) :]))
    with compiled(shared, then=lambda program: _in_worker(shared, program, memory, library)) as result:
        if complaint := re.search(r"^\[ERROR\].*#(?:ctrl|sche|workspace)\.[\w.]+: *(.*)", result.log, re.MULTILINE):
            raise KernelError(
                f"{diagnosis.place(call.code)}: PyPTO's scheduler stopped: {diagnosis.tidy(complaint[1])}"
            )
        if isinstance(result.outcome, TilebookError):
            raise result.outcome
        return result.outcome


def _in_worker(
    call: KernelCall, program: private.HostProgram, memory: Memory, library: Path
) -> tuple[devicecode.DeviceCode, list[int]] | TilebookError:
    """Returns the code and the arguments that it read, or what is wrong."""
    code, place = devicecode.read(OUTPUT), diagnosis.place(call.code)
    if not code.instructions:
        return KernelError(f"{place}: PyPTO generated no device code. Does it write any output?")
    if breach := next(rules.breaches(code.instructions), None):
        line = devicecode.source_line(OUTPUT, breach.instruction)
        return KernelError(diagnosis.at_instruction(call.code, line, breach.instruction.name, *breach[1:]))
    chip = Chip(library)
    try:
        chip.load(*build.kernel(OUTPUT))
    except UnsupportedError as refusal:
        return UnsupportedError(f"{place}: {refusal}. `--run_mode emu` may check its values.")
    chip.watch_scheduler(next(OUTPUT.glob("*/kernel_aicore")).with_name("dyn_topo.txt"))
    workspace_bytes = program.schedule()
    chip.map(memory, call.code.co_varnames[: len(call.tensors)], workspace_bytes)
    if finding := chip.run(default_seconds() / 10):
        if finding.kind == "scheduler":
            private.SCHEDULER_FAILED.touch()
        return findings.error_for(finding, call.code, code, OUTPUT)
    # The scheduler reads integers too, for its loops' bounds.
    return code, [i for i, tensor in enumerate(call.tensors) if chip.was_read(i) or not tensor.is_floating_point()]
