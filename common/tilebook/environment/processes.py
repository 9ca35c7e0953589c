"""This machine's cores, and tying a process to its parent."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """However the parent ends, this process then gets the signal. Only Linux offers that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)
