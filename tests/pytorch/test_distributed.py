"""DTensors, tensor parallelism and FSDP2, in two processes on the loopback interface."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def test_two_processes_compute_what_one_does(cpu, tmp_path):
    checks = ["by_rows", "tensor_parallel", *["fully_sharded"] * bool(importlib.util.find_spec("transformers"))]
    script, env = Path(__file__).with_name("two_processes.py"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([sys.executable, script, rank, tmp_path / "store", *checks], env=env) for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
