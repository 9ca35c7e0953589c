"""Time operators: modelled in sim, measured beside PyTorch on an NPU or a GPU.

Each case passes the precision check first.
"""

import argparse
from typing import TYPE_CHECKING

from tilebook.cli import options
from tilebook.contract import catalog
from tilebook.errors import SetupError
from tilebook.tiling import chip

if TYPE_CHECKING:
    import torch

    from tilebook.check.selection import Chosen
    from tilebook.report import Row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME|DIR", help="samples, operators or folders (default: all)")
    options.add_target(parser, ("npu", "sim", "cuda"))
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
    from tilebook.bench import table
    from tilebook.check import selection
    from tilebook.check.table import show_problems

    mode = args.run_mode
    operators = [op for name in args.names for op in catalog.select(name)] or [
        op
        for folder in catalog.all_samples()
        if catalog.kernel_file(folder, cuda=mode == "cuda")
        for op in catalog.operators(folder)
    ]
    chosen = [one for op in operators for one in selection.benchmarks(op, mode, args.shape, args.dtype)]
    if (args.timeline or args.trace) and (mode != "sim" or len(chosen) != 1):
        raise SetupError("--timeline and --trace show one case in sim mode. Name one operator, and give --shape.")

    console = report.console(args.json)
    console.print(f"{mode} mode: {description}")
    rows: list[Row] = []
    for one in chosen:
        with report.activity(f"timing {one.operator.name} {one.case.name} ({len(rows) + 1} of {len(chosen)})"):
            rows.append(_benchmark(one, args, device) | {"device": description})
    table.show(console, rows)
    show_problems(console, rows)
    report.write_json(args.json, rows)
    if args.plot and (timed := [row for row in rows if row["passed"]]):
        from tilebook.bench import plot

        plot.save(timed, args.plot, description)
    return 0 if all(row["passed"] for row in rows) else 1


def _benchmark(chosen: "Chosen", args: argparse.Namespace, device: "torch.device") -> "Row":
    from tilebook.bench import table
    from tilebook.bench.measurement import Measurement
    from tilebook.check import runner
    from tilebook.runtime import call

    operator, mode = chosen.operator, args.run_mode
    arguments = runner.arguments_for(*chosen, device)
    traffic = operator.bytes_moved(arguments, outputs := call.allocate(operator, arguments))
    if not any(output.numel() for output in outputs):
        raise SetupError("An empty shape launches nothing, so there is nothing to time. Give a larger --shape.")
    del outputs
    flops = operator.flops(**operator.named(arguments))
    # In sim the values come from emu, since the cost model compiles the kernel anyway.
    row = runner.check(*chosen, "emu" if mode == "sim" else mode, device) | {"mode": mode}
    if not row["passed"]:
        return row
    if mode == "cuda":
        from tilebook.bench import cuda

        return row | table.figures(cuda.measure(operator, arguments), traffic, flops, modelled=False)

    from tilebook.bench import ascend

    if mode == "npu":
        limit = ascend.roofline(traffic, flops, flops > 10 * traffic, args.bandwidth)
        measured = Measurement(row["time_us"], row["peers_us"], *limit, {"assumed_gbps": args.bandwidth})
        return row | table.figures(measured, traffic, flops, modelled=False)

    measurement, modelled = ascend.model(operator, arguments, traffic, flops, args.bandwidth)
    if args.timeline or args.trace:
        from tilebook.bench import timeline
        from tilebook.check.table import label

        if args.timeline:
            timeline.save_picture(modelled, args.timeline, label(row))
        if args.trace:
            timeline.save_trace(modelled, args.trace)
    return row | table.figures(measurement, traffic, flops, modelled=True)
