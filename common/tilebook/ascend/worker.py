"""Runs a job in a forked process, under limits of time and memory.

A failed compile spoils PyPTO for the rest of its process, and some tilings crash it outright, so every compile gets
a process of its own. A fork already has torch loaded and sees the caller's kernel, wherever that was defined.
"""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tilebook.environment.folders import naming_a_full_disk, require_room
from tilebook.environment.processes import available_memory, die_with_parent
from tilebook.environment.supervisor import Supervisor
from tilebook.errors import KernelError, SetupError, TilebookError


def default_seconds() -> float:
    text = os.environ.get("TILEBOOK_COMPILE_SECONDS") or "600"
    try:
        return float(text)
    except ValueError:
        raise SetupError(f"TILEBOOK_COMPILE_SECONDS is {text!r}. Set it to a number of seconds.") from None


def _skip_inherited_exit_handlers() -> None:
    """C's exit runs its handlers newest first, so it will stop here. The parent's may wait for threads that a fork
    does not have, as the profiler's do."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc["_exit"], None)
    libc["__cxa_atexit"](libc.fflush, None, None)


class Worker(Supervisor):
    """`job()` runs with `folder` as its current folder. What it prints goes to `screen`."""

    def __init__(self, job: Callable[[], Any], seconds: float | None = None, memory: int | None = None) -> None:
        with naming_a_full_disk("TMPDIR"):
            super().__init__(seconds or default_seconds(), memory or available_memory() * 3 // 4)
        self.screen = self.folder / "screen.txt"
        self._result = self.folder / "result.pickle"
        try:
            self.fork(lambda: self._run(job))
        except BaseException:
            self.close()
            raise

    def _run(self, job: Callable[[], Any]) -> NoReturn:
        try:
            die_with_parent()
            _skip_inherited_exit_handlers()
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            faulthandler.disable()
            gc.freeze()  # or a collection would copy all of the parent's pages
            screen = os.open(self.screen, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(screen, 1)
            os.dup2(screen, 2)
            sys.stdout = sys.stderr = os.fdopen(screen, "w", buffering=1)
            os.chdir(self.folder)
            tempfile.tempdir = os.environ["TMPDIR"] = str(self.folder)
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            try:
                outcome = job()
            except TilebookError as error:
                outcome = error
            except Exception:
                outcome = KernelError(traceback.format_exc())
            self._result.write_bytes(pickle.dumps(outcome))
            # C's exit, not Python's: it flushes PyPTO's C++ streams, and runs none of the parent's Python clean-up.
            ctypes.CDLL(None).exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def result(self) -> Any:
        """Wait for the job, and return what it returned or raise what it raised."""
        status = self.wait()
        require_room(self.folder, "TMPDIR")  # PyPTO says nothing when it cannot write a file
        if status is None:
            limit = f"after {self.seconds:g} s (TILEBOOK_COMPILE_SECONDS sets the limit)"
            limit = limit if self.passed_limit == "time" else f"at {(self.memory or 0) / 2**30:.1f} GB of memory"
            raise KernelError(f"PyPTO was stopped {limit}. Larger tiles or a smaller shape make a smaller graph.")
        if status or not self._result.exists():  # a crash on the way out may have cut its logs short
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_words = (
                self.screen.read_text(errors="replace").strip().splitlines()[-1:] if self.screen.exists() else []
            )
            raise KernelError(" ".join([f"PyPTO crashed ({how}).", *last_words]))
        outcome = pickle.loads(self._result.read_bytes())
        if isinstance(outcome, TilebookError):
            raise outcome
        return outcome
