"""Times one tiling on the NPU in a new process: a fork cannot use the device, and a bad tiling may crash it."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tilebook.ascend import npu
from tilebook.ascend.worker import die_with_parent
from tilebook.bench.target import Target
from tilebook.errors import KernelError, plainly
from tilebook.runtime import backend_for, call
from tilebook.tiling import choice
from tilebook.tune.ranking import Cost, Ranker, forcing


class ByMeasurement(Ranker):
    basis = "measured"

    def jobs(self, asked: int | None) -> int:
        return 1  # one chip times one kernel at a time

    def cost(self, request: choice.Request, tiling: Any, memory: int) -> Cost:
        """The worker's folder takes PyPTO's output, and its limits hold for the new process."""
        operator, result = self.chosen.operator, os.path.abspath("time_us.txt")
        task = {
            "target": self.target._replace(names=[str(operator.file or operator.folder)]),
            "case": [operator.name, self.chosen.case.name],
            "key": request.tunable.key(operator.name, request.problem),
            "fields": dataclasses.asdict(tiling),
            "result": result,
        }
        command = [sys.executable, "-m", __name__, json.dumps(task)]
        done = subprocess.run(command, capture_output=True, text=True, preexec_fn=die_with_parent)
        if done.returncode:
            raise KernelError(done.stderr.strip() or f"The process ended with status {done.returncode}.")
        return Cost(float(Path(result).read_text()))

    def figures(self, cost: Cost) -> dict[str, Any]:
        return {"time_us": cost.microseconds}


def _measure(target: list[Any], case: list[str], key: dict[str, str], fields: dict[str, Any], result: str) -> int:
    wanted = Target(*target)
    device, _ = backend_for(wanted.mode).prepare()
    chosen = next(one for one in wanted.chosen() if [one.operator.name, one.case.name] == case)
    ranker = ByMeasurement(wanted, chosen, device)
    request = next(each for each in ranker.requests() if each.tunable.key(chosen.operator.name, each.problem) == key)
    with forcing(request, dataclasses.replace(request.tiling, **fields)):
        Path(result).write_text(str(npu.time_us(lambda: call.call(chosen.operator, ranker.arguments, wanted.mode))))
    return 0


if __name__ == "__main__":
    raise SystemExit(plainly(lambda: _measure(**json.loads(sys.argv[1]))))
