"""Time operators: modelled in sim, measured beside PyTorch on an NPU or a GPU.

Each case passes the precision check first.
"""

import argparse

from tilebook.cli import options
from tilebook.errors import SetupError
from tilebook.tiling import chip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME|DIR", help="samples, operators or folders (default: all)")
    options.add_target(parser, ("npu", "sim", "cuda"))
    options.add_timed_cases(parser)
    parser.add_argument("--example-tiles", action="store_true", help="sim: also model the untuned tiles, however slow")
    parser.add_argument("--plot", metavar="PNG", type=options.output_file, help="a bar chart beside the peers")
    parser.add_argument("--timeline", metavar="PNG", type=options.output_file, help="sim: a picture of cores and pipes")
    parser.add_argument("--trace", metavar="JSON", type=options.output_file, help="sim: a trace for ui.perfetto.dev")
    parser.add_argument(
        "--bandwidth",
        metavar="GB/S",
        type=options.positive,
        default=chip.ASSUMED_GBPS,
        help="the NPU memory bandwidth to assume (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    device, description = options.start(args)

    from tilebook import report
    from tilebook.bench import runner, table
    from tilebook.bench.target import Target
    from tilebook.check.table import show_problems

    mode = args.run_mode
    timer = runner.timer_for(mode)(args.bandwidth, args.example_tiles, args.timeline, args.trace)
    chosen = Target(args.names, mode, args.shape, args.dtype, args.case, args.set, args.backward).chosen()
    if (args.timeline or args.trace) and not (timer.modelled and len(chosen) == 1):
        raise SetupError(
            "--timeline and --trace show one case in sim mode. Name one operator, and give --case or --shape."
        )

    console = report.console(args.json)
    console.print(f"{mode} mode: {description}")
    rows: list[report.Row] = []
    for one in chosen:
        with report.activity(f"timing {one.operator.name} {one.case.name} ({len(rows) + 1} of {len(chosen)})"):
            rows.append(runner.benchmark(one, timer, device) | {"mode": mode, "device": description})
    if timed := [row for row in rows if row["passed"]]:
        (table.show_modelled if timer.modelled else table.show_measured)(console, timed)
    show_problems(console, rows)
    report.write_json(args.json, rows)
    if args.plot and timed:
        from tilebook.bench import plot

        plot.save(timed, args.plot, description)
    return 0 if len(timed) == len(rows) else 1
