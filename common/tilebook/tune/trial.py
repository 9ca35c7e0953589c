"""Times one tiling on the NPU in a new process: a fork cannot use the device, and a bad tiling may crash it."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from tilebook.ascend import npu
from tilebook.ascend.worker import die_with_parent
from tilebook.check import runner
from tilebook.check.selection import Chosen, own_shape
from tilebook.contract import catalog
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.errors import KernelError, plainly
from tilebook.runtime import backend_for, call
from tilebook.tiling import choice


def measure_in_new_process(chosen: Chosen, tunable: choice.Tunable[Any], tiling: Any) -> float:
    """Call this in a worker, whose folder takes PyPTO's output and whose limits then hold for the new process."""
    operator = chosen.operator
    task = [str(operator.folder), operator.name, shape_name(chosen.case.shape), dtype_name(chosen.dtype)]
    task += [tunable.name, json.dumps(dataclasses.asdict(tiling)), os.path.abspath("time_us.txt")]
    done = subprocess.run(
        [sys.executable, "-m", __name__, *task], capture_output=True, text=True, preexec_fn=die_with_parent
    )
    if done.returncode:
        raise KernelError(done.stderr.strip() or f"The process ended with status {done.returncode}.")
    return float(Path(task[-1]).read_text())


def requests_of(chosen: Chosen, mode: str, device: torch.device) -> list[choice.Request]:
    """The tilings that the operator's launch asks for."""
    with choice.observed() as requests, backend_for(mode).kernels_off():
        call.call(chosen.operator, runner.arguments_for(*chosen, device), mode)
    return requests


def _measure(folder: str, name: str, shape: str, dtype: str, rule: str, fields: str, result: str) -> int:
    device, _ = backend_for("npu").prepare()
    operator = next(op for op in catalog.operators(Path(folder)) if op.name == name)
    chosen = own_shape(operator, shape, dtype)
    request = next(request for request in requests_of(chosen, "npu", device) if request.tunable.name == rule)
    arguments = runner.arguments_for(*chosen, device)
    with choice.forced({request.tunable: dataclasses.replace(request.tiling, **json.loads(fields))}):
        Path(result).write_text(str(npu.time_us(lambda: call.call(operator, arguments, "npu"))))
    return 0


if __name__ == "__main__":
    raise SystemExit(plainly(lambda: _measure(*sys.argv[1:])))
