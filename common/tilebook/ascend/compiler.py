"""One quiet run of PyPTO's compiler in a worker, with any failure turned into one plain message."""

import contextlib
import dataclasses
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tilebook.ascend import diagnosis, private
from tilebook.ascend.worker import Worker
from tilebook.environment import builds, host_compiler, versions
from tilebook.environment.supervisor import Supervisor
from tilebook.errors import KernelError, SetupError

KEEP_VARIABLE = "TILEBOOK_KEEP_OUTPUT"
OUTPUT = Path("output")


@dataclasses.dataclass
class KernelCall:
    kernel: private.Kernel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.tensors, self.constants, self.annotations = private.split_arguments(self.kernel, self.args, self.kwargs)
        self.code = private.source_function(self.kernel).__code__

    def key(self) -> tuple[Any, ...]:
        """Calls with equal keys compile to the same graph and take the same time."""
        return self.kernel, tuple((t.shape, t.dtype) for t in self.tensors), repr(self.constants)


@dataclasses.dataclass
class Compiled:
    folder: Path  # PyPTO's output folder
    log: str
    outcome: Any = None  # what `then` returned


@contextlib.contextmanager
def compiled(
    call: KernelCall, memory: int | None = None, then: Callable[[private.HostProgram], Any] = lambda _: None
) -> Iterator[Compiled]:
    """Compile `call`, and run `then` in the same worker, whose folder holds OUTPUT. That lasts until the block ends."""
    versions.require_tried()
    host_compiler.require_compiler()
    standard_headers = _standard_headers()

    def job() -> Any:
        _confine_output()
        _offer(standard_headers)
        being_handled, outcomes = sys.exc_info()[1], []
        try:
            with torch.no_grad():
                private.compile_on_host(call.kernel, call.args, call.kwargs, lambda p: outcomes.append(then(p)))
        except SetupError:
            raise
        except Exception as error:
            return diagnosis.Failure.of(error, call.code, being_handled)
        return outcomes

    for is_last_try in False, True:
        with Worker(job, memory=memory) as worker:
            try:
                outcome = worker.result()
            except KernelError as error:
                outcome = diagnosis.Failure(str(error))
            finally:
                log = _take_log(worker.pid)
                log += worker.screen.read_text(errors="replace") if worker.screen.exists() else ""
            # On a busy host, the scheduler's threads now and then crash or lose a batch. No task has run by then.
            if not (is_last_try or worker.passed_limit) and (worker.folder / private.SCHEDULER_FAILED).exists():
                continue
            if keep := os.environ.get(KEEP_VARIABLE):
                _keep(worker.folder / OUTPUT, log, Path(keep), call.code.co_name)
            if isinstance(outcome, diagnosis.Failure):
                raise KernelError(diagnosis.explain(call.code, outcome, log))
            yield Compiled(worker.folder / OUTPUT, log, *outcome)
            return


def _confine_output() -> None:
    """To the current folder, by relative paths: PyPTO puts them in shell commands unquoted."""
    os.mkdir("bin")
    # After modelling, PyPTO starts `python3` three times to draw pictures that we never read.
    Path("bin/python3").symlink_to(shutil.which("true") or "/bin/true")
    os.environ.update(PATH=f"bin{os.pathsep}{os.environ['PATH']}", TILE_FWK_OUTPUT_DIR=str(OUTPUT), PYPTO_HOME="home")


def _standard_headers() -> Path:
    """PyPTO builds each kernel's loops with g++, which would spend half of a compile's time on reading these."""

    def make(supervisor: Supervisor, target: Path) -> None:
        registers = ["-mno-sse2", "-mno-sse"] if platform.machine() == "x86_64" else ["-mgeneral-regs-only"]
        source = "".join(f"#include <{name}>\n" for name in ("stdint.h", "atomic", "cstdint", "vector"))
        flags = ["-fPIC", "-fno-stack-protector", "-O2", *registers]  # PyPTO's. With others, g++ ignores the file.
        host_compiler.require_built(host_compiler.compile_source(supervisor, source, target, flags, "c++-header"))

    return builds.kept(f"standard-{host_compiler.identity()}.gch", make)


def _offer(precompiled: Path) -> None:
    """In place of the first header that the loops' source includes."""
    os.mkdir("include")
    Path("include/stdint.h.gch").symlink_to(precompiled)
    os.environ["CPATH"] = os.pathsep.join(filter(None, ["include", os.environ.get("CPATH")]))


def log_folder() -> Path:
    work = os.environ.get("ASCEND_WORK_PATH")
    return Path(os.environ.get("ASCEND_PROCESS_LOG_PATH") or (f"{work}/log" if work else Path.home() / "ascend/log"))


def _take_log(pid: int) -> str:
    """PyPTO fixes its log folder when it is imported, so a worker's files are known by the pid in their names."""
    text = ""
    for path in sorted(log_folder().glob(f"debug/*/pypto-*-{pid}_*.log")):
        with contextlib.suppress(OSError):
            if path.parent.name == "plog":
                text += path.read_text(errors="replace")
            path.unlink()
    return text


def _keep(output: Path, log: str, parent: Path, name: str) -> None:
    parent.mkdir(parents=True, exist_ok=True)
    target = Path(tempfile.mkdtemp(prefix=re.sub(r"\W", "_", name) + "-", dir=parent))
    (target / "log.txt").write_text(log)
    if output.exists():
        shutil.copytree(output, target, dirs_exist_ok=True)
