"""Sums up several samples, on the screen and as JUnit XML."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from rich.console import Console

from tilebook import report
from tilebook.check.process import SampleResult
from tilebook.check.table import label, verdict


def show(console: Console, results: Sequence[SampleResult], mode: str) -> None:
    cells = [
        (result.name, verdict(result.exit_status == 0), result.ending, _cases(result), f"{result.seconds:.0f}")
        for result in results
    ]
    console.print(report.table(("sample", "", "", "cases", "seconds"), cells, left=3))
    passed = sum(result.exit_status == 0 for result in results)
    console.print(verdict(passed == len(results)), f"{passed} of {len(results)} samples in {mode} mode")


def show_by_device(console: Console, results: Sequence[SampleResult], mode: str) -> None:
    """A row for each sample and a column for each device, and then a line for each device that failed."""
    columns: dict[int | None, list[SampleResult]] = {}
    for result in results:
        columns.setdefault(result.device, []).append(result)
    cells = [
        (line[0].name, *(verdict(each.exit_status == 0).append(f" {_cases(each)}", "none") for each in line))
        for line in zip(*columns.values(), strict=True)
    ]
    console.print(report.table(("sample", *(f"device {device}" for device in columns)), cells, left=len(columns) + 1))
    bad = {device: failed for device, column in columns.items() if (failed := [r for r in column if r.exit_status])}
    for device, failed in bad.items():
        if failed[0].started:
            console.print(verdict(False), f"device {device}: {', '.join(result.name for result in failed)}")
        else:
            console.print(verdict(False), f"device {device} did not start: {failed[0].rows[-1]['problem']}")
    console.print(verdict(not bad), f"{len(columns) - len(bad)} of {len(columns)} devices in {mode} mode")


def _cases(result: SampleResult) -> str:
    return f"{sum(row['passed'] for row in result.rows)} of {len(result.rows)}" if result.started else "not run"


def junit(results: Sequence[SampleResult]) -> str:
    root = ElementTree.Element("testsuites")
    several = len({result.device for result in results}) > 1
    for result in results:
        failures = sum(not row["passed"] for row in result.rows)
        counts = {"tests": str(len(result.rows)), "failures": str(failures), "time": f"{result.seconds:.2f}"}
        name = f"{result.name} on device {result.device}" if several else result.name
        suite = ElementTree.SubElement(root, "testsuite", counts, name=name)
        place = ""
        if result.device is not None:
            place = f".device{result.device}"
            properties = ElementTree.SubElement(suite, "properties")
            ElementTree.SubElement(properties, "property", name="device", value=str(result.device))
        for row in result.rows:
            group = f"{result.name}.{row['mode']}{place}"
            case = ElementTree.SubElement(suite, "testcase", classname=group, name=label(row))
            if not row["passed"]:
                ElementTree.SubElement(case, "failure", message=row["problem"].splitlines()[0]).text = row["problem"]
    ElementTree.indent(root)
    # XML cannot hold control characters, even escaped.
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "?", ElementTree.tostring(root, "unicode"))
