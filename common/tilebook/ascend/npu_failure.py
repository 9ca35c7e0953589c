"""Turns a failure of PyPTO's launch, or a fault on the chip, into one message with the cause."""

import contextlib
import os
import re
import traceback
from types import CodeType

from tilebook.ascend import diagnosis, private
from tilebook.ascend.compiler import log_folder
from tilebook.environment import device_compiler
from tilebook.environment.compiler_files import CompilerFiles
from tilebook.environment.devices import first_lines
from tilebook.errors import KernelError, TilebookError

_HINTS = {
    r"507018": "This code often means a driver or CANN too old for PyPTO: it needs HDK 25.2.0 and CANN 8.5.0 or later.",
    r"function nested": "An earlier compile failed, which spoils PyPTO for the whole process. Mend that one first.",
}
# Where a kernel's loops are built, PyPTO's error has no words but the name of its C++ function.
_A_PROGRAM_FAILED = re.compile(r"failed with return code|DoCompileCmd|func Compile(AndLoadSection|SourceCode)")


def of_launch(error: Exception, files: CompilerFiles) -> KernelError | None:
    """None if the error is already plain, or is no kernel's, such as a bug in the launch function round it."""
    kernel = _kernel_in(error)
    if kernel is None or isinstance(error, TilebookError | MemoryError) or "out of memory" in str(error):
        return None
    message = diagnosis.explain(kernel, diagnosis.Failure.of(error, kernel), _log())
    if _A_PROGRAM_FAILED.search("".join(traceback.format_exception(error))):
        message = message.removesuffix(" .") + " The device compiler failed, and has said why on stderr."
        if wrong := device_compiler.what_is_wrong():
            message += f" {wrong}"
        if kept := files.keep_last(os.getpid()):
            message += f"\nThe source is kept in {kept}"
    return KernelError(_with_advice(message, message + str(error)))


def on_chip(error: Exception) -> KernelError:
    return KernelError(
        _with_advice(f"The NPU reported a fault in work launched earlier: {first_lines(error)}", str(error))
    )


def _with_advice(message: str, evidence: str) -> str:
    hints = "".join(f" {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, evidence))
    return f"{message}{hints}\nThe logs of process {os.getpid()} are under {log_folder()}."


def _kernel_in(error: Exception) -> CodeType | None:
    """The kernel that was being called."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("pypto."):
            with contextlib.suppress(AttributeError):
                return private.source_function(frame.f_locals.get("self")).__code__
    return None


def _log() -> str:
    """Where the passes say what "Run pass failed" means."""
    try:
        return "".join(
            path.read_text(errors="replace") for path in sorted(log_folder().glob(f"debug/plog/*-{os.getpid()}_*.log"))
        )
    except OSError:
        return ""
