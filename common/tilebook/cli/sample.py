"""Check this sample's kernels against PyTorch."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from tilebook import runtime
from tilebook.cli import options
from tilebook.contract import catalog
from tilebook.errors import plainly


def main(kernel_file: str | None, argv: Sequence[str] | None = None) -> int:
    """The command line of one sample. `tilebook check` runs this module, with --sample in place of a file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="names of cases or operators; see --list")
    options.add_selection(parser)
    options.add_target(parser)
    parser.add_argument("--sample", default=kernel_file, help=argparse.SUPPRESS)
    parser.add_argument("--progress", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(argv)
    if kernel_file and kernel_file.endswith("_cuda.py"):
        args.run_mode = args.run_mode or "cuda"
    return plainly(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    device, description = (None, "") if args.list else options.start(args)

    from tilebook import report
    from tilebook.check import runner, selection, table

    path = Path(args.sample).resolve()
    folder = path if path.is_dir() else path.parent
    operators = catalog.operators(folder)
    console = report.console(args.json)
    if device is None:
        console.print(table.listing(operators, runtime.is_cuda(args.run_mode)))
        return 0

    mode = args.run_mode
    chosen = selection.checks(operators, mode, args.cases, args.all, args.shape, args.dtype)
    console.print(f"{folder.name} in {mode} mode: {description}")
    rows: list[report.Row] = []
    for operator, case, dtype in chosen:
        with report.activity(f"checking {operator.name} {case.name} ({len(rows) + 1} of {len(chosen)})"):
            rows.append(runner.check(operator, case, dtype, mode, device, model=not rows))
        if args.progress:
            with args.progress.open("a") as progress:
                print(json.dumps(rows[-1]), file=progress)
    table.show(console, folder.name, rows)
    report.write_json(args.json, rows)
    return 0 if all(row["passed"] for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main(None))
