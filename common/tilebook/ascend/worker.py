"""Runs a job in a forked process, under limits of time and memory.

A failed compile spoils PyPTO for the rest of its process, and some tilings crash it outright, so every compile gets
a process of its own. A fork already has torch loaded and sees the caller's kernel, wherever that was defined.
"""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import select
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from tilebook.ascend.scratch import Scratch
from tilebook.environment.processes import die_with_parent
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


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Python discards a KeyboardInterrupt that is raised in one of the hooks round a fork."""
    handler, caught = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: caught.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        signal.raise_signal(signal.SIGINT)


def available_memory() -> int:
    for line in Path("/proc/meminfo").read_text().splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _private_memory(pid: int) -> int:
    try:
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


class Worker:
    """`job()` runs with `folder` as its current folder. What it prints goes to `screen`. Use it in a `with`."""

    def __init__(self, job: Callable[[], Any], seconds: float | None = None, memory: int | None = None) -> None:
        self._seconds = seconds or default_seconds()
        self._deadline = time.monotonic() + self._seconds
        self._memory = memory or available_memory() * 3 // 4
        self._inherited = _private_memory(os.getpid())
        self._stopped: str | None = None
        self._status: int | None = None
        self._scratch = Scratch()
        self.folder = self._scratch.folder
        self.screen = self.folder / "screen.txt"
        self._result = self.folder / "result.pickle"
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = 0
        try:
            with _ctrl_c_deferred():
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # it keeps off torch's threads
                    self.pid = os.fork()
                if self.pid == 0:
                    self._run(job)
                os.setpgid(self.pid, self.pid)  # so that the programs it starts end with it
                self._scratch.watch(self.pid)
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

    def done(self) -> bool:
        """Whether the job has ended. This also ends a job that is past a limit."""
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._status = status
            elif time.monotonic() > self._deadline:
                self._stop(f"was stopped after {self._seconds:g} s (TILEBOOK_COMPILE_SECONDS sets the limit)")
            elif _private_memory(self.pid) - self._inherited > self._memory:
                self._stop(f"was stopped at {self._memory / 2**30:.1f} GB of memory")
        return self._status is not None

    def result(self) -> Any:
        """Wait for the job, and return what it returned or raise what it raised."""
        while not self.done():
            select.select([], [], [], 0.01)
        if self._stopped:
            raise KernelError(f"PyPTO {self._stopped}. Larger tiles or a smaller shape make a smaller graph.")
        if self._status or not self._result.exists():  # a crash on the way out may have cut its logs short
            code = os.waitstatus_to_exitcode(self._status or 0)
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            last_words = (
                self.screen.read_text(errors="replace").strip().splitlines()[-1:] if self.screen.exists() else []
            )
            raise KernelError(" ".join([f"PyPTO crashed ({how}).", *last_words]))
        outcome = pickle.loads(self._result.read_bytes())
        if isinstance(outcome, TilebookError):
            raise outcome
        return outcome

    def _stop(self, reason: str) -> None:
        os.kill(self.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):  # it was stopped before it had a group
            os.killpg(self.pid, signal.SIGKILL)
        self._stopped, self._status = reason, os.waitpid(self.pid, 0)[1]

    def close(self) -> None:
        if self.pid and self._status is None:
            self._stop("was interrupted")
        self._scratch.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
