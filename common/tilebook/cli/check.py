"""Check samples against PyTorch, each in a process of its own.

A sample that fails, crashes or runs out of time does not stop the others.
"""

import argparse
from pathlib import Path

from tilebook.cli import options
from tilebook.contract import catalog
from tilebook.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME|DIR", help="samples, operators or folders (default: all)")
    parser.add_argument("--case", action="append", default=[], help="only this case; may be repeated")
    options.add_selection(parser)
    options.add_target(parser)
    parser.add_argument("--junit", metavar="FILE", type=options.output_file, help="write the rows as JUnit XML")
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=options.positive, default=1800.0, help="for each sample (default: 1800)"
    )


def run(args: argparse.Namespace) -> int:
    if not args.list:
        options.start(args)

    from tilebook import report
    from tilebook.check import suite

    flags = [
        f"--{name}={value}" for name in ("run_mode", "shape", "dtype") if (value := getattr(args, name)) is not None
    ]
    flags += [f"--set={setting}" for setting in args.set]
    flags += [f"--{name}" for name in ("all", "list") if getattr(args, name)]
    to_stderr = "-" in (args.json, args.junit)
    console = report.console("-" if to_stderr else None)
    if args.run_mode == "sim" and not args.list:
        from tilebook.ascend import interpreter

        interpreter.library()  # built here, so that no sample's time limit pays for it

    results = []
    for folder, operators in _targets(args).items():
        results.append(suite.run_sample(folder, [*flags, "--", *operators, *args.case], args, to_stderr))
        console.print()
    if not args.list:
        suite.show_summary(console, results, args.run_mode)
        report.write_json(args.json, [row for result in results for row in result.rows])
        if args.junit:
            report.write(args.junit, suite.junit(results))
    return max(result.exit_status for result in results)


def _targets(args: argparse.Namespace) -> dict[Path, list[str]]:
    """Each sample's folder or named file, with the operators asked for: none means all of them."""
    if not args.names:
        found = catalog.all_samples()
        if args.run_mode == "cuda":  # a Triton kernel is optional
            found = [folder for folder in found if catalog.kernel_file(folder, cuda=True)]
        if not found:
            raise SetupError(f"There are no samples in {catalog.shipped_folder()}. Install tilebook again.")
        return {folder: [] for folder in found}
    asked: dict[Path, list[str | None]] = {}
    for name in args.names:
        for folder, operator in catalog.resolve(name):
            asked.setdefault(catalog.named_file(name) or folder, []).append(operator)
    return {folder: [] if None in names else list(filter(None, names)) for folder, names in asked.items()}
