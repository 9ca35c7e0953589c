"""Check this sample's kernels against PyTorch."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from tilebook import runtime
from tilebook.cli import options
from tilebook.contract import catalog, layout
from tilebook.environment.processes import die_with_parent
from tilebook.errors import SetupError, plainly

if TYPE_CHECKING:
    from tilebook.contract.operator import Operator


def main(kernel_file: str | None, argv: Sequence[str] | None = None) -> int:
    """The command line of one sample. `tilebook check` runs this module, with --sample in place of a file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="names of cases or operators; see --list")
    options.add_selection(parser)
    options.add_target(parser)
    parser.add_argument("--sample", default=kernel_file, help=argparse.SUPPRESS)
    parser.add_argument("--progress", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(argv)
    if kernel_file and catalog.kind_of(Path(kernel_file).resolve())[0]:
        args.run_mode = args.run_mode or "cuda"
    return plainly(lambda: _run(args, sys.argv[1:] if argv is None else argv))


def _run(args: argparse.Namespace, argv: Sequence[str]) -> int:
    device, description = (None, "") if args.list else options.start(args)

    from tilebook import report
    from tilebook.check import follow_up, runner, selection, suite, table
    from tilebook.check.progress import Progress
    from tilebook.contract.dtypes import dtype_name
    from tilebook.contract.operator import seeded

    progress = Progress.load(args.progress)
    progress.save(args.progress)
    path = Path(args.sample).resolve()
    folder = path if path.is_dir() else layout.sample_of(path)
    operators = catalog.operators(folder, catalog.named_file(str(path)))
    console = report.console(args.json)
    if device is None:
        console.print(table.listing(operators, runtime.is_cuda(args.run_mode)))
        return 0

    mode = args.run_mode
    chosen = selection.checks(operators, mode, args.cases, args.all, args.shape, args.dtype, args.set)
    named, cuda = catalog.named_file(str(path)), runtime.is_cuda(mode)
    if named and catalog.kind_of(named)[0] != cuda and named != catalog.kernel_file(folder, *catalog.kind_of(named)):
        raise SetupError(f"{mode} mode would not run {named.name}. Choose a --run_mode that does.")
    backend = runtime.backend_for(mode)
    if backend.fragile and not args.progress and not args.pdb:
        return suite.run_alone(path, argv, backend, console, args.json)
    rows = progress.rows  # those of an earlier process, if this one goes on after it
    if not rows:
        console.print(f"{folder.name} in {mode} mode: {description}")
        console.print("Checking", ", ".join(map(os.path.relpath, _files(operators, cuda))))
    on_device: set[object] = set()
    on_failure = _debug if args.pdb else None
    for one in chosen[len(rows) :]:
        operator, case, dtype = one
        compiled = case.compiled or args.all or case.name in args.cases
        identity = {"op": operator.name, "case": case.name, "shape": list(case.shape), "dtype": dtype_name(dtype)}
        doing = f"checking {operator.name} {case.name} ({len(rows) + 1} of {len(chosen)})"
        with seeded(args.seed), contextlib.nullcontext() if args.pdb else report.activity(doing):
            repeat = {"repeat": follow_up.command(path, one, mode, args.set)}
            progress.begin(identity | repeat, args.progress)
            row = runner.check(
                operator, case, dtype, mode, device, not rows, compiled=compiled, seen=on_device, on_failure=on_failure
            )
        row |= {} if row["passed"] else repeat
        progress.spoiled = not row["passed"] and backend.is_spoiled()
        progress.end(row, args.progress)
        if progress.spoiled:
            return 1
    table.show(console, folder.name, rows, args.relative_errors)
    report.write_json(None if args.progress else args.json, rows)  # else the process that started this one does
    progress.finished = True
    progress.save(args.progress)
    return 0 if all(row["passed"] for row in rows) else 1


def _debug(problem: str, stop: TracebackType | None) -> None:
    import pdb

    print(f"FAIL: {problem}", file=sys.stderr, flush=True)
    pdb.post_mortem(stop)


def _files(operators: Sequence["Operator"], cuda: bool) -> list[Path]:
    """The plain files that the check launches from, and then fast/ or cuda/."""
    from tilebook.contract.backward import gradients_of

    passes = [each for op in operators for each in (op, gradients_of(op)) if each]
    files = [catalog.file_of(catalog.plain(each), cuda) for each in passes]
    fast = [layout.fast_file(each.folder, cuda, each.is_backward) for each in passes if not each.file]
    return list(dict.fromkeys([*filter(None, files), *(file.parent for file in fast if file and file not in files)]))


if __name__ == "__main__":
    die_with_parent(signal.SIGTERM)
    raise SystemExit(main(None))
