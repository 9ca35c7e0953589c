"""The errors that the command line prints as one message, with no traceback."""

import os
import sys
from collections.abc import Callable


class TilebookError(RuntimeError):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class SetupError(TilebookError):
    """The command's arguments or the machine's set-up are wrong; no kernel is at fault."""

    exit_status = 2


class KernelError(TilebookError):
    """A kernel did not compile, or did something that gives wrong values."""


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


def plainly(command: Callable[[], int]) -> int:
    """Run a command, and report our own errors as a message and an exit status."""
    try:
        return command()
    except TilebookError as error:
        print(f"tilebook: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("tilebook: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `tilebook doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
