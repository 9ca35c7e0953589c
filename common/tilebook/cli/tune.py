"""Search an operator's tilings for one shape, and keep the best for later calls.

It ranks by the estimate in sim, and by measured time on an NPU. Ctrl-C keeps the best so far.
"""

import argparse
import math

from tilebook.cli import options
from tilebook.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME|DIR", help="an operator, a sample or a folder")
    options.add_target(parser, ("npu", "sim"))
    options.add_timed_cases(parser)
    parser.add_argument(
        "--budget", metavar="SECONDS", type=options.positive, default=90.0, help="for each search (default: 90)"
    )
    parser.add_argument("--trials", metavar="N", type=options.positive, default=math.inf, help="stop after N tilings")
    parser.add_argument("--jobs", type=options.positive, help="workers at once in sim (default: one for each core)")


def run(args: argparse.Namespace) -> int:
    if args.shape is None and not args.case:
        raise SetupError("A tiling is tuned for one shape. Add --shape, such as `--shape 2048x2048`, or --case.")
    device, description = options.start(args)

    from tilebook import report
    from tilebook.bench.target import Target
    from tilebook.tiling import store
    from tilebook.tune import tuner

    store.require_writable()
    target = Target([args.name], args.run_mode, args.shape, args.dtype, args.case, args.set, args.backward)
    chosen, jobs = target.chosen(), args.jobs and math.ceil(args.jobs)
    rankers = (tuner.RANKERS[args.run_mode](target, one, device) for one in chosen)
    console = report.console(args.json)
    console.print(f"{args.run_mode} mode: {description}")
    rows = []
    try:
        for row in (row for ranker in rankers for row in tuner.tune(ranker, args.budget, args.trials, jobs, console)):
            rows.append(row)
            if row["interrupted"]:
                break
    finally:
        if rows:  # their tilings are stored, whatever became of a later search
            report.write_json(args.json, rows)
    return 0
