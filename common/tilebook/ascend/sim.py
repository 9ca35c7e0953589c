"""The sim mode: PyPTO's own compiler, with real values from its interpreter."""

import re
from typing import Any

import torch

from tilebook.ascend import diagnosis, private
from tilebook.ascend.compiler import Compiled, KernelCall, compiled
from tilebook.errors import KernelError, UnsupportedError

# The interpreter copies whole tensors in every loop iteration, so its time and memory grow quadratically.
INTERPRETER_ELEMENTS = 2**22


def fits_interpreter(call: KernelCall) -> bool:
    return sum(tensor.numel() for tensor in call.tensors) <= INTERPRETER_ELEMENTS


def run_kernel(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Compile a call through every pass, check the final graph against the first, and write its values."""
    run(KernelCall(kernel, args, kwargs), all_passes=True)


def interpret(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write a call's values from the tensor graph alone. Quicker, but it proves nothing about the tiles."""
    run(KernelCall(kernel, args, kwargs), all_passes=False)


def run(call: KernelCall, all_passes: bool, before_scheduling: bool = False) -> None:
    if not fits_interpreter(call):
        raise UnsupportedError(
            f"{call.code.co_name}'s tensors hold {sum(t.numel() for t in call.tensors):,} elements, and PyPTO's "
            f"interpreter is too slow past {INTERPRETER_ELEMENTS:,}. Use a smaller shape, or `--run_mode emu`."
        )
    with compiled(call, interpret=True, all_passes=all_passes, before_scheduling=before_scheduling) as result:
        # The interpreter cannot read back a spilled tile of unaligned width, through no fault of the kernel.
        if not before_scheduling and re.search(r"= !\d+ TILE_COPY_IN.*#workspace_base_offset", result.log):
            return run(call, all_passes, before_scheduling=True)
        if all_passes:
            _require_verdict(call, result)
        values = [_dumped(call, result, index) for index in range(len(call.tensors))]
    # Arguments may share memory, so only what the kernel changed is written back.
    targets = [tensor.detach().reshape(-1).view(torch.uint8).view(-1, tensor.element_size()) for tensor in call.tensors]
    changes = [(new.view_as(old) != old).any(1) for old, new in zip(targets, values, strict=True)]
    for target, new, changed in zip(targets, values, changes, strict=True):
        if changed.any():
            target.copy_(torch.where(changed[:, None], new.view_as(target), target))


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


def _dumped(call: KernelCall, result: Compiled, index: int) -> torch.Tensor:
    tensor = call.tensors[index]
    dumps = sorted(result.folder.glob(f"*/verify_*/tensor_graph/tensor_graph~{index}~[0-9]*.data"))
    data = bytearray(dumps[-1].read_bytes()) if dumps else bytearray()
    if not data or len(data) != tensor.numel() * tensor.element_size():
        raise KernelError(
            f"{diagnosis.place(call.code)}: PyPTO's interpreter gave no values of shape {list(tensor.shape)} for "
            f"`{call.code.co_varnames[index]}`. Check that what is written to it has its shape and dtype."
        )
    return torch.frombuffer(data, dtype=torch.uint8)
