"""Runs samples side by side: on the host one for each core, and otherwise one for each device."""

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from rich.console import Console

from tilebook import report
from tilebook.check import table
from tilebook.check.process import SampleProcess, SampleResult
from tilebook.environment.processes import cores
from tilebook.runtime.backend import Backend

# PyPTO's scheduler fills hundreds of MB afresh for each kernel. Page faults would take half of a small one's time.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def run(
    samples: Sequence[SampleProcess], devices: Sequence[int], jobs: int | None, console: Console
) -> list[SampleResult]:
    """Every sample on each device, or once if there is none. The results come in that order, device by device."""
    most = len(devices) or len(samples)  # a device takes one sample at a time, since its times are measured
    at_once = min(jobs or len(devices) or cores(), most)
    places, stop = threading.Semaphore(at_once), threading.Event()
    shared = _shared_environment(at_once, console)
    unusable: dict[int | None, SampleResult] = {}

    def run_one(sample: SampleProcess, device: int | None) -> SampleResult:
        if first := unusable.get(device):
            rows = [row | {"op": sample.name} for row in first.rows]
            return dataclasses.replace(first, name=sample.name, rows=rows, seconds=0, stdout=b"", stderr=b"")
        own = {} if device is None else {"TILE_FWK_DEVICE_ID": str(device)}
        with places:
            result = dataclasses.replace(sample, environment=shared | own, live=at_once == 1, stop=stop).run()
        if device is not None:
            result.device, result.rows = device, [row | {"device": device} for row in result.rows]
            if len(devices) > 1 and not result.started:
                unusable[device] = result
        if at_once == 1 and not stop.is_set():
            _show(result, console)
        return result

    with contextlib.ExitStack() as stack:
        futures = []
        for device in devices or (None,):
            pool = ThreadPoolExecutor(1 if devices else at_once)
            stack.callback(pool.shutdown, cancel_futures=True)
            futures += [pool.submit(run_one, sample, device) for sample in samples]
        stack.callback(stop.set)
        for future in as_completed(futures):
            result = future.result()
            if at_once > 1 and (result.stdout or result.stderr or result.seconds):
                _show(result, console)
        return [future.result() for future in futures]


def run_alone(target: Path, flags: Sequence[str], backend: Backend, console: Console, json_target: str | None) -> int:
    """For a sample's own command line, in a mode where a case can end the process."""
    result = SampleProcess(target, flags, backend, to_stderr=json_target == "-").run()
    if result.exit_status == 2 and len(result.rows) == 1:
        return 2  # it has said why, in one message
    if result.ending:
        table.show_problems(console, result.rows)
    report.write_json(json_target, result.rows)
    return result.exit_status


def _shared_environment(at_once: int, console: Console) -> dict[str, str]:
    shared = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _HUGE_PAGES)}
    if at_once == 1:
        return shared
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(cores() // at_once, 1))
    if console.is_terminal:
        shared |= {report.RELAYED_VARIABLE: "1", "FORCE_COLOR": "1", "COLUMNS": str(console.width)}
    return shared


def _show(result: SampleResult, console: Console) -> None:
    streams = [(console.file, result.stdout), (sys.stderr, result.stderr)]
    for stream, said in streams if result.ending else streams[::-1]:  # the verdict, or what took its place, is last
        stream.write(said.decode(sys.stderr.encoding, "replace"))
        stream.flush()
    if result.ending and len(result.rows) > 1:  # it never came to its table
        table.show_problems(console, result.rows)
    console.print()
