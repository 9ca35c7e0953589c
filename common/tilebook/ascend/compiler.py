"""One quiet run of PyPTO's compiler in a worker, with any failure turned into one plain message."""

import contextlib
import dataclasses
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from tilebook.ascend import diagnosis, interpreter, private
from tilebook.ascend.worker import Worker
from tilebook.errors import KernelError

KEEP_VARIABLE = "TILEBOOK_KEEP_OUTPUT"

_loops_built: set[CodeType] = set()


@dataclasses.dataclass
class KernelCall:
    kernel: private.Kernel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.tensors, self.constants, _ = private.split_arguments(self.kernel, self.args, self.kwargs)
        self.code = private.source_function(self.kernel).__code__

    def key(self) -> tuple[Any, ...]:
        """Calls with equal keys compile to the same graph and take the same time."""
        return self.kernel, tuple((t.shape, t.dtype) for t in self.tensors), repr(self.constants)


@dataclasses.dataclass
class Compiled:
    folder: Path  # PyPTO's output folder
    log: str


@contextlib.contextmanager
def compiled(
    call: KernelCall, memory: int | None = None, *, raising: type[KernelError] = KernelError, **stages: bool
) -> Iterator[Compiled]:
    """Compile `call`, with the `stages` of private.compile_on_host. Its files last until the block ends."""
    private.require_supported_version()
    interpreter.require_compiler()
    library = interpreter.library() if stages.get("interpret") else None
    # After modelling, PyPTO starts `python3` three times to draw pictures that we never read.
    skipped = ["python3"]
    # Half of a compile's time goes on building the kernel's loops with g++. Only the model runs them, and what could
    # fail there, such as a loop's name, shows the first time.
    if call.code in _loops_built and not stages.get("model"):
        skipped += ["g++", "ld", "objcopy"]

    def job() -> diagnosis.Failure | None:
        _confine_output(skipped)
        if library:
            interpreter.load(library)
        being_handled = sys.exc_info()[1]
        try:
            with torch.no_grad():
                private.compile_on_host(call.kernel, call.args, call.kwargs, **stages)
        except Exception as error:
            return diagnosis.Failure.of(error, call.code, being_handled)
        return None

    with Worker(job, memory=memory) as worker:
        try:
            failure = worker.result()
        except KernelError as error:
            failure = diagnosis.Failure(str(error))
        finally:
            log = _take_log(worker.pid) + (worker.screen.read_text(errors="replace") if worker.screen.exists() else "")
        if keep := os.environ.get(KEEP_VARIABLE):
            _keep(worker.folder / "output", log, Path(keep), call.code.co_name)
        if failure:
            raise raising(diagnosis.explain(call.code, failure, log))
        if stages.get("all_passes", True):
            _loops_built.add(call.code)
        yield Compiled(worker.folder / "output", log)


def _confine_output(skipped_programs: list[str]) -> None:
    """To the current folder, by relative paths: PyPTO puts them in shell commands unquoted."""
    os.mkdir("bin")
    for name in skipped_programs:
        Path("bin", name).symlink_to(shutil.which("true") or "/bin/true")
    os.environ.update(PATH=f"bin{os.pathsep}{os.environ['PATH']}", TILE_FWK_OUTPUT_DIR="output", PYPTO_HOME="home")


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
