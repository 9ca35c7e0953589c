"""A script that reads the files of PyPTO's cost model gets them, as well as real values."""

import linecache
import os
from pathlib import Path
from typing import Any

from tilebook.ascend import private
from tilebook.ascend.worker import Worker

FOLDER = "CostModelSimulationOutput"


def is_wanted(kernel: private.Kernel) -> bool:
    """Whether the kernel asks for PyPTO's SIM mode, in a file that goes on to read what that mode leaves."""
    lines = linecache.getlines(private.source_function(kernel).__code__.co_filename)
    return private.asks_for_sim(kernel) and any(FOLDER in line for line in lines)


def run(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """It writes under ./output, as it would without tilebook. In a worker, it cannot zero the caller's tensors."""
    folder = os.getcwd()

    def job() -> None:
        os.chdir(folder)
        private.call_unintercepted(kernel, args, kwargs)

    with Worker(job) as worker:
        worker.result()
    # A script finds its own run's folder by the process id in the name.
    for made in Path(os.environ.get("TILE_FWK_OUTPUT_DIR") or "output").glob(f"output_*_{worker.pid}_*"):
        made.rename(made.with_name(made.name.replace(f"_{worker.pid}_", f"_{os.getpid()}_")))
