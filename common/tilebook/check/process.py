"""Runs one sample in a process of its own, and leaves nothing of it behind.

On an NPU, PyPTO ends the process when the device compiler fails, and is past use after any other failed compile. So
there a new process goes on with the next case.
"""

import contextlib
import dataclasses
import os
import re
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilebook.check.progress import Progress
from tilebook.environment import compiler_files, device_compiler
from tilebook.environment.supervisor import Supervisor
from tilebook.report import Row
from tilebook.runtime.backend import Backend

GRACE_SECONDS = 3  # for a process to clean up after SIGTERM
MOST_QUOTED_LINES = 40
_A_COMPILER_FAILED = re.compile(r"\berror:|make.*: \*\*\*|not found")
_STACK_FRAME = re.compile(r"\(.*\) \[0x[0-9a-f]+\]|^'?$")


@dataclasses.dataclass
class SampleResult:
    name: str
    rows: list[Row]
    seconds: float
    exit_status: int
    ending: str = ""  # what went wrong with the process itself
    device: int | None = None
    started: bool = True  # whether the mode, and so the device, came up
    stdout: bytes = b""  # these two hold what was not shown as it came
    stderr: bytes = b""


@dataclasses.dataclass
class SampleProcess:
    target: Path  # the sample's folder, or one of its files
    flags: Sequence[str]
    backend: Backend | None  # None if no case is to run
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    timeout: float | None = None
    live: bool = True  # whether its output is shown as it comes
    to_stderr: bool = False
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def name(self) -> str:
        return (self.target if self.target.is_dir() else self.target.parent).name

    def run(self) -> SampleResult:
        self._relayed = 0
        self._fragile = bool(self.backend and self.backend.fragile)
        with contextlib.ExitStack() as stack:
            self._child = stack.enter_context(Supervisor(self.timeout, grace=GRACE_SECONDS))
            scratch = self._child.folder
            self._file, self._stdout, self._stderr = (scratch / name for name in ("progress", "out", "err"))
            self._stdout.touch()
            self._stderr.touch()
            # Processes side by side would each prune the others' files from PyPTO's one home.
            env = os.environ | {"TMPDIR": str(scratch), "PYPTO_HOME": str(scratch), **self.environment}
            if self._fragile:
                self._files = compiler_files.CompilerFiles()
                stack.callback(self._files.clear)
                env[compiler_files.VARIABLE] = str(self._files.folder)
            else:
                env.setdefault("ASCEND_PROCESS_LOG_PATH", str(scratch))
            result = None
            while result is None:
                result = self._attempt(env)
            if not self.live:
                result.stdout, result.stderr = self._stdout.read_bytes(), self._stderr.read_bytes()
            return result

    def _attempt(self, env: Mapping[str, str]) -> SampleResult | None:
        """None if a new process is to go on with the next case."""
        status = self._run_once(env)
        progress = Progress.load(self._file)
        failed = any(not row["passed"] for row in progress.rows)
        if (status == 0 and not self.backend) or (progress.finished and status == failed):
            return SampleResult(self.name, progress.rows, self._child.elapsed, int(failed))
        if status is None:
            ending = f"timed out after {self.timeout or 0:g} s (--timeout sets the limit)"
        else:
            ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"stopped with exit status {status}"
        words = self._words_since(progress.stderr_offset)
        if self._fragile and status not in (None, 2) and (progress.running or progress.spoiled):
            if progress.running:
                progress.rows.append(self._failure(progress.running, f"The process {ending}."))
            if not (wrong := self._explain(progress, words)):
                Progress(progress.rows, stderr_offset=self._stderr.stat().st_size).save(self._file)
                return None
            status, ending, words = 2, "stopped, as no kernel can compile on this box", wrong
        identity = {"op": self.name, "case": "process", "shape": [], "dtype": ""}
        row = self._failure(identity, f"{ending}\n{words}".strip())
        seconds, status = self._child.elapsed, 2 if status == 2 else 1
        return SampleResult(self.name, [*progress.rows, row], seconds, status, ending, started=self._file.exists())

    def _failure(self, case: Row, problem: str) -> Row:
        mode = self.backend.name if self.backend else None
        return case | {"mode": mode, "passed": False, "problem": problem, "notes": []}

    def _explain(self, progress: Progress, words: str) -> str | None:
        """Add to the last row what the process could not say itself. Returns the box's own fault, if it has one."""
        row = progress.rows[-1]
        if not _A_COMPILER_FAILED.search(words):
            row["problem"] += f" Its last words:\n{words}" if words and progress.running else ""
            return None
        known = "" if progress.running else f"{row['problem']}\n"
        row["problem"] = f"{known}The device compiler failed:\n{words}"
        if (kept := self._files.keep_last(self._child.pid)) and str(kept) not in known:
            row["problem"] += f"\nThe source is kept in {kept}"
        return device_compiler.what_is_wrong()

    def _words_since(self, offset: int) -> str:
        text = self._stderr.read_bytes()[offset:].decode(errors="replace")
        lines = [line for line in re.sub(r"\x1b\[\d+m", "", text).splitlines() if not _STACK_FRAME.search(line)]
        first_error = next((number for number, line in enumerate(lines) if _A_COMPILER_FAILED.search(line)), len(lines))
        start = max(0, min(first_error - 5, len(lines) - MOST_QUOTED_LINES))
        return "\n".join(lines[start : start + MOST_QUOTED_LINES])

    def _run_once(self, env: Mapping[str, str]) -> int | None:
        """The process's exit status, which is None if it had to be stopped."""
        command = [sys.executable, "-m", "tilebook.cli.sample", f"--sample={self.target}", f"--progress={self._file}"]
        sys.stdout.flush()
        with self._stdout.open("ab") as out, self._stderr.open("ab") as err:
            self._child.spawn(
                [*command, *self.flags],
                env=env,
                stdout=(2 if self.to_stderr else None) if self.live else out,
                stderr=None if self.live and not self._fragile else err,
            )
        try:
            return self._child.wait(self._is_wanted)
        finally:
            self._child.stop()
            self._relay()

    def _is_wanted(self) -> bool:
        self._relay()
        return not self.stop.is_set()

    def _relay(self) -> None:
        if self.live:
            with self._stderr.open("rb") as file:
                file.seek(self._relayed)
                self._relayed += sys.stderr.buffer.write(file.read())
            sys.stderr.flush()
