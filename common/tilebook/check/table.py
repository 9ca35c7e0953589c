"""The precision table of one sample."""

import re
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilebook import report
from tilebook.check.standard import cases_of
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import Operator
from tilebook.report import Row, figure


def verdict(passed: bool) -> Text:
    return Text("PASS", "bold green") if passed else Text("FAIL", "bold red")


def label(row: Row) -> str:
    return f"{row['op']} {row['case']} {shape_name(row['shape'])} {row['dtype']}"


def listing(operators: Sequence[Operator], cuda: bool) -> Table:
    rows = [
        (op.name, case.name, shape_name(case.shape), " ".join(map(dtype_name, case.dtypes)), "yes" * case.quick)
        for op in operators
        for case in cases_of(op)
        if case.runs_on(cuda)
    ]
    return report.table(("op", "case", "shape", "dtypes", "quick"), rows, left=5)


def show(console: Console, sample: str, rows: Sequence[Row], relative_errors: bool = False) -> None:
    errors = {"max_error": "our error", "torch_error": "PyTorch's"}
    errors |= {"mere": "MERE", "mare": "MARE"} if relative_errors else {}
    headings = ["op", "case", "shape", "output", "dtype", *errors.values(), "µs", "torch_npu µs"]
    cells = []
    for row in rows:
        # One output needs no name, and a failure before any was compared has only the row itself.
        parts: list[Row] = row["outputs"] if len(row.get("outputs", ())) > 1 else [row | {"name": ""}]
        for part in parts:
            whole = row if part is parts[0] else {}
            is_blamed = whole and not row["passed"] and all(each["passed"] for each in parts)
            cells.append(
                (
                    row["op"] if whole and row["op"] != sample else "",
                    whole.get("case"),
                    shape_name(whole.get("shape", ())) if whole else "",
                    part["name"],
                    part["dtype"],
                    *(figure(part.get(key), ".1e") for key in errors),
                    figure(whole.get("time_us"), ".1f"),
                    figure(whole.get("peers_us", {}).get("torch_npu"), ".1f"),
                    verdict(part["passed"] and not is_blamed),
                    "; ".join(dict.fromkeys(map(_kind, whole.get("notes", ())))),
                )
            )
    console.print(report.table([*headings, "", ""], cells, left=5))
    for warning in dict.fromkeys(note for row in rows for note in row["notes"] if note.startswith("warning")):
        console.print(warning)
    for row in rows:
        if row.get("cycles"):
            estimate = f"an estimated {row['estimate_us']:.1f} µs and its launch"
            console.print(f"{label(row)}: {estimate}; {row['cycles']:,} cycles (modelled)")
    show_problems(console, rows)
    passed = sum(row["passed"] for row in rows)
    total = f"{sample}: {passed} of {len(rows)} cases in {rows[0]['mode']} mode"
    if rows[0]["mode"] == "sim":
        total += f"; {sum(row.get('device_code', False) for row in rows)} ran as device code"
    console.print(verdict(passed == len(rows)), total)


def _kind(note: str) -> str:
    found = re.search(r" \[([a-z _-]+)\]$", note, re.MULTILINE)
    return note.partition(":")[0] + (f": {found[1]}" if found else "")


def show_problems(console: Console, rows: Sequence[Row]) -> None:
    for row in rows:
        if not row["passed"]:
            console.print(verdict(False), f"{label(row)}: {row['problem']}")
            if "repeat" in row:
                console.print(f"Again: {row['repeat']}")
