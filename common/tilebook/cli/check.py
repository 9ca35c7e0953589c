"""Check samples against PyTorch, each in a process of its own.

A sample that fails, crashes or runs out of time does not stop the others, and nor does a bad chip.
"""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tilebook import runtime
from tilebook.cli import options, sample
from tilebook.contract import catalog
from tilebook.environment.devices import numbers_of
from tilebook.errors import SetupError

if TYPE_CHECKING:
    from tilebook.runtime.backend import Backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME|DIR", help="samples, operators or folders (default: all)")
    parser.add_argument("--case", action="append", default=[], help="only this case; may be repeated")
    options.add_selection(parser)
    options.add_target(parser)
    parser.add_argument("--junit", metavar="FILE", type=options.output_file, help="write the rows as JUnit XML")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=options.positive,
        help="for each sample (default: 1800, or 7200 with --all)",
    )
    parser.add_argument(
        "--devices", metavar="all|0,2,5", type=_device_list, help="check each of these chips, side by side"
    )
    parser.add_argument(
        "--jobs", "-j", metavar="N", type=_count, help="samples at once (default: one for each core, or each device)"
    )


def _device_list(text: str) -> list[int]:
    """Empty for all."""
    if text.lower() == "all":
        return []
    if not re.fullmatch(r" *[0-9]+ *(, *[0-9]+ *)*", text):
        raise argparse.ArgumentTypeError(f"expected `all`, or device numbers such as 0,2,5, got {text!r}")
    return list(dict.fromkeys(map(int, text.split(","))))


def _count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    backend = None if args.list else options.settle(args)
    devices = _devices(backend, args.devices) if backend else []
    targets = _targets(args)

    from tilebook import report
    from tilebook.check import suite, summary
    from tilebook.check.process import SampleProcess

    valued = ("run_mode", "shape", "dtype", "seed")
    flags = [f"--{name}={value}" for name in valued if (value := getattr(args, name)) is not None]
    flags += [f"--set={setting}" for setting in args.set]
    flags += [f"--{name}" for name in ("all", "list", "relative_errors") if getattr(args, name)]
    if args.pdb:  # a debugger needs this process's terminal
        if args.json or args.junit or args.devices is not None:
            raise SetupError("--pdb checks each sample in this process. Leave out --json, --junit and --devices.")
        return max(sample.main(str(at), [*flags, "--pdb", "--", *names, *args.case]) for at, names in targets.items())
    to_stderr, timeout = "-" in (args.json, args.junit), args.timeout or (7200.0 if args.all else 1800.0)
    console = report.console("-" if to_stderr else None)
    samples = [
        SampleProcess(target, [*flags, "--", *names, *args.case], backend, timeout=timeout, to_stderr=to_stderr)
        for target, names in targets.items()
    ]
    if backend:
        backend.build()
    results = suite.run(samples, devices, args.jobs, console)
    if backend:
        (summary.show if args.devices is None else summary.show_by_device)(console, results, backend.name)
        report.write_json(args.json, [row for result in results for row in result.rows])
        if args.junit:
            report.write(args.junit, summary.junit(results))
    return max(result.exit_status for result in results)


def _devices(backend: "Backend", asked: list[int] | None) -> list[int]:
    """Empty on the host. A device that --devices names is not opened here, where a bad one would stop them all."""
    if asked is not None and (count := backend.device_count()):
        if max(asked, default=0) >= count:
            raise SetupError(f"--devices names {max(asked)}, but the {backend.name} mode sees {numbers_of(count)}.")
        return asked or list(range(count))
    device, _ = backend.prepare()
    if asked is not None:
        raise SetupError(f"--devices picks chips, and here the {backend.name} mode runs on the host. Leave it out.")
    return [] if device.index is None else [device.index]


def _targets(args: argparse.Namespace) -> dict[Path, list[str]]:
    """Each sample's folder or named file, with the operators asked for: none means all of them."""
    if not args.names:
        found = catalog.all_samples()
        if runtime.is_cuda(args.run_mode):  # a Triton kernel is optional
            found = [folder for folder in found if catalog.kernel_file(folder, cuda=True)]
        if not found:
            raise SetupError(f"There are no samples in {catalog.shipped_folder()}. Install tilebook again.")
        return {folder: [] for folder in found}
    asked: dict[Path, list[str | None]] = {}
    for name in args.names:
        for folder, operator in catalog.resolve(name):
            asked.setdefault(catalog.named_file(name) or folder, []).append(operator)
    return {folder: [] if None in names else list(filter(None, names)) for folder, names in asked.items()}
