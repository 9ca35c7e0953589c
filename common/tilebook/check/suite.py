"""Runs each sample in a process of its own, and sums up."""

import argparse
import dataclasses
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console

from tilebook import report
from tilebook.check.table import label, verdict
from tilebook.report import Row


@dataclasses.dataclass
class SampleResult:
    name: str
    rows: list[Row]
    seconds: float
    exit_status: int
    ending: str = ""  # what went wrong with the process itself


def run_sample(folder: Path, flags: Sequence[str], args: argparse.Namespace, to_stderr: bool) -> SampleResult:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tilebook-") as scratch:
        # Rows arrive one by one, so those before a crash are kept. The JSON file comes last and shows a full run.
        progress, finished = Path(scratch, "rows.jsonl"), Path(scratch, "rows.json")
        progress.touch()
        own = [f"--sample={folder}", f"--progress={progress}", f"--json={finished}"]
        command = [sys.executable, "-m", "tilebook.cli.sample", *own, *flags]
        sys.stdout.flush()
        try:
            status = subprocess.run(command, timeout=args.timeout, stdout=2 if to_stderr else None).returncode
            ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"stopped with exit status {status}"
        except subprocess.TimeoutExpired:
            status, ending = 1, f"timed out after {args.timeout:g} s (--timeout sets the limit)"
        rows = [json.loads(line) for line in progress.read_text().split("\n")[:-1]]
        if (status == 0 and args.list) or (finished.exists() and status == any(not row["passed"] for row in rows)):
            return SampleResult(folder.name, rows, time.monotonic() - began, status)
    identity = {"op": folder.name, "case": "process", "shape": [], "dtype": "", "mode": args.run_mode}
    rows.append(identity | {"passed": False, "problem": ending, "notes": []})
    return SampleResult(folder.name, rows, time.monotonic() - began, 2 if status == 2 else 1, ending)


def show_summary(console: Console, results: Sequence[SampleResult], mode: str) -> None:
    cells = [
        (
            result.name,
            verdict(result.exit_status == 0),
            result.ending,
            f"{sum(row['passed'] for row in result.rows)} of {len(result.rows)}",
            f"{result.seconds:.0f}",
        )
        for result in results
    ]
    console.print(report.table(("sample", "", "", "cases", "seconds"), cells, left=3))
    passed = sum(result.exit_status == 0 for result in results)
    console.print(verdict(passed == len(results)), f"{passed} of {len(results)} samples in {mode} mode")


def junit(results: Sequence[SampleResult]) -> str:
    root = ElementTree.Element("testsuites")
    for result in results:
        failures = sum(not row["passed"] for row in result.rows)
        counts = {"tests": str(len(result.rows)), "failures": str(failures), "time": f"{result.seconds:.2f}"}
        suite = ElementTree.SubElement(root, "testsuite", counts, name=result.name)
        for row in result.rows:
            case = ElementTree.SubElement(suite, "testcase", classname=f"{result.name}.{row['mode']}", name=label(row))
            if not row["passed"]:
                ElementTree.SubElement(case, "failure", message=row["problem"].splitlines()[0]).text = row["problem"]
    ElementTree.indent(root)
    # XML cannot hold control characters, even escaped.
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", ElementTree.tostring(root, "unicode"))
