"""Times one tiling on the NPU in a new process: a fork cannot use the device, and a bad tiling may crash it."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tilebook.ascend.worker import die_with_parent
from tilebook.check.selection import Chosen, own_shape
from tilebook.cli import plainly
from tilebook.core import call, catalog, modes
from tilebook.core.dtypes import dtype_name, shape_name
from tilebook.errors import KernelError
from tilebook.tuning import choice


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


def _measure(folder: str, name: str, shape: str, dtype: str, rule: str, fields: str, result: str) -> int:
    device, _ = modes.prepare("npu")

    from tilebook.ascend import backend, npu

    operator = next(op for op in catalog.operators(Path(folder)) if op.name == name)
    _, case, torch_dtype = own_shape(operator, shape, dtype)
    with choice.observed() as requests:
        backend.kernel_calls(operator, operator.arguments(case, torch_dtype))
    request = next(request for request in requests if request.tunable.name == rule)
    arguments = operator.arguments(case, torch_dtype, device)
    with choice.forced({request.tunable: dataclasses.replace(request.tiling, **json.loads(fields))}):
        Path(result).write_text(str(npu.time_us(lambda: call.call(operator, arguments, "npu"))))
    return 0


if __name__ == "__main__":
    raise SystemExit(plainly(lambda: _measure(*sys.argv[1:])))
