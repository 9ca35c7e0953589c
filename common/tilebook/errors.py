"""The errors that the command line prints as one message, with no traceback."""

import codecs
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn


class TilebookError(RuntimeError):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class SetupError(TilebookError):
    """The command's arguments or the machine's set-up are wrong; no kernel is at fault."""

    exit_status = 2


class KernelError(TilebookError):
    """A kernel did not compile, or did something that gives wrong values."""


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelFault(KernelError):
    """`emu` found that the kernel gives wrong values, or cannot run. `kind` is its row in docs/faults.md."""

    kind: str
    site: Site


class UnsupportedError(TilebookError, NotImplementedError):
    """The call is valid, but past what this back end can do. Raised before any launch."""

    exit_status = 2


class NoKernelError(SetupError, UnsupportedError):
    """The sample has no kernel for this device."""


# Each argument error is also what PyTorch raises for the same mistake, so callers' `except` clauses keep working.
class ArgumentError(TilebookError, ValueError):
    """An operator was called with a bad argument. Raised before any launch."""

    exit_status = 2


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong Python type."""


class DtypeError(ArgumentTypeError, NotImplementedError):
    """A tensor has a dtype that the operator does not take."""


class DimensionError(ArgumentError, IndexError):
    """A `dim` names no axis of the tensor."""


class Stopped(KeyboardInterrupt):
    """A signal other than Ctrl-C asks the process to end. It unwinds in the same way, so that all is cleaned up."""


def _stop(number: int, _: object) -> NoReturn:
    raise Stopped(number)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A signal that has a handler, or is ignored as under nohup, is left alone."""
    asked = (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ()
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in asked if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(str.maketrans("µ×", "ux"))
    return text.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error("tilebook", _in_ascii)


def plainly(command: Callable[[], int]) -> int:
    """Run a command, and report our own errors as a message and an exit status."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="tilebook")  # an ASCII locale has no µ
    try:
        with _unwinding_on_signals():
            return command()
    except TilebookError as error:
        print(f"tilebook: {error}", file=sys.stderr)
        return error.exit_status
    except Stopped as stop:
        print(f"tilebook: stopped by {signal.Signals(stop.args[0]).name}", file=sys.stderr)
        return 128 + stop.args[0]
    except KeyboardInterrupt:
        print("tilebook: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `tilebook doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
