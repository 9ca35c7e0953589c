"""Child processes, under limits of time and memory, and a temporary folder for them. Neither outlives its owner."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from tilebook.environment.processes import private_memory

# A signal leaves Python no chance to clean up, so a shell waits on a pipe. It is sent each process group, and an empty
# line if all is well. If the pipe closes instead, the owner has died.
_JANITOR = """
while read -r line; do [ -z "$line" ] && exit; group=$line; done
[ "$1" != 0 ] && kill -s TERM -- "-$group" && command -p sleep "$1"
kill -s KILL -- "-$group"; command -p rm -rf -- "$0"
"""
_STUCK_SECONDS = 3  # a process that is stuck in a driver cannot be killed, and is waited for no longer
_Self = TypeVar("_Self")


class Supervisor:
    """Runs one child at a time, in a process group of its own, so that the programs it starts end with it.

    The limits hold for all its children together. With a `grace`, a child gets SIGTERM that many seconds before
    SIGKILL. Use it in a `with`.
    """

    def __init__(
        self, seconds: float | None = None, memory: int | None = None, *, grace: int = 0, parent: Path | None = None
    ) -> None:
        self.seconds, self.memory, self._grace = seconds, memory, grace
        self.pid = 0
        self.status: int | None = None  # negative for a signal
        self.passed_limit: Literal["time", "memory"] | None = None
        self._began, self._inherited, self._running = time.monotonic(), 0, False
        self._program: subprocess.Popen[bytes] | None = None
        self.folder = Path(tempfile.mkdtemp(prefix="tilebook-", dir=parent)).absolute()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.folder, str(grace)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a signal to the owner's whole group
        )

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def spawn(self, command: Sequence[str], **options: Any) -> None:
        """Start a program, with the `options` of subprocess.Popen."""
        with _ctrl_c_deferred():
            self._program = subprocess.Popen(command, start_new_session=True, **options)
            self._watch(self._program.pid)

    def fork(self, child: Callable[[], NoReturn]) -> None:
        self._inherited = private_memory(os.getpid())
        sys.stdout.flush()
        sys.stderr.flush()
        with _ctrl_c_deferred():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # the child keeps off torch's threads
                pid = os.fork()
            if pid == 0:
                child()
            os.setpgid(pid, pid)
            self._watch(pid)

    def done(self) -> bool:
        """Whether the child has ended. This also ends one that is past a limit."""
        if self._running and not self._has_ended():
            if self.seconds and self.elapsed > self.seconds:
                self.passed_limit = "time"
            elif self.memory and private_memory(self.pid) - self._inherited > self.memory:
                self.passed_limit = "memory"
            else:
                return False
        self.stop()
        return True

    def wait(self, going_on: Callable[[], bool] = lambda: True) -> int | None:
        """The child's exit status, or None if it was stopped: at a limit, or since `going_on()` said no."""
        while not self.done():
            if not going_on():
                self.stop()
                return None
            time.sleep(min(0.1, 0.005 + self.elapsed / 100))
        return None if self.passed_limit else self.status

    def stop(self) -> None:
        """End the child, and whatever it has left running."""
        if not self._running:
            return
        try:
            if self._grace:
                self._send(signal.SIGTERM, self._grace)
        finally:
            self._send(signal.SIGKILL, _STUCK_SECONDS)
            self._running = False

    def close(self) -> None:
        try:
            self.stop()
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
            if self._janitor.returncode is None:
                self._janitor.communicate(b"\n")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self, pid: int) -> None:
        self.pid, self.status, self._running = pid, None, True
        assert self._janitor.stdin
        self._janitor.stdin.write(b"%d\n" % pid)

    def _has_ended(self) -> bool:
        if self._program:
            self.status = self._program.poll()
        elif self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status is not None

    def _send(self, number: int, seconds: float) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        deadline = time.monotonic() + seconds
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Until the child is known. Python also discards a KeyboardInterrupt in one of the hooks round a fork."""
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
