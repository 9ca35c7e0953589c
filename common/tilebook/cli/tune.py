"""Search an operator's tilings for one shape, and keep the best for later calls.

It ranks by modelled cycles in sim, and by measured time on an NPU. Ctrl-C keeps the best so far.
"""

import argparse
import os

from tilebook.cli import options
from tilebook.contract import catalog
from tilebook.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME|DIR", help="an operator, a sample or a folder")
    options.add_target(parser, ("npu", "sim"))
    parser.add_argument(
        "--budget", metavar="SECONDS", type=options.positive, default=90.0, help="for each search (default: 90)"
    )
    parser.add_argument("--jobs", type=options.positive, help="workers at once in sim (default: one for each core)")


def run(args: argparse.Namespace) -> int:
    if args.shape is None:
        raise SetupError("A tiling is tuned for one shape. Add --shape, such as `--shape 2048x2048 --dtype fp32`.")
    device, description = options.start(args)

    from tilebook import report
    from tilebook.check import selection
    from tilebook.tiling import store
    from tilebook.tune import tuner

    store.require_writable()
    chosen = [selection.own_shape(op, args.shape, args.dtype) for op in catalog.select(args.name)]
    # One chip times one kernel at a time.
    jobs = 1 if args.run_mode == "npu" else max(1, int(args.jobs or len(os.sched_getaffinity(0))))
    console = report.console(args.json)
    console.print(f"{args.run_mode} mode: {description}")
    rows = []
    for row in (row for one in chosen for row in tuner.tune(one, args.run_mode, device, args.budget, jobs, console)):
        rows.append(row)
        if row["interrupted"]:
            break
    report.write_json(args.json, rows)
    return 0
