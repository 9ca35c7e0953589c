"""The benchmark's rows, and their tables."""

from collections.abc import Sequence

from rich.console import Console

from tilebook import report
from tilebook.bench.measurement import Measurement, Work
from tilebook.contract.dtypes import shape_name
from tilebook.report import Row, figure

_NAMING = ("op", "case", "shape", "dtype")


def figures(measurement: Measurement, work: Work, modelled: bool) -> Row:
    time, peers = measurement.time_us, measurement.peers_us
    # A timer that takes in more than the call, such as both passes, gives its own.
    traffic, flops = measurement.details.get("bytes", work.least_bytes), measurement.details.get("flops", work.flops)
    return {
        "basis": "modelled" if modelled else "measured",
        "time_us": time,
        "peers_us": peers,
        "speedup": min(peers.values()) / time if peers else None,
        "bytes": traffic,
        "flops": flops,
        "gbps": traffic / time / 1e3,
        "tflops": flops / time / 1e6,
        "limit": measurement.limit,
        "limit_us": measurement.limit_us,
        "share_of_limit": measurement.limit_us / time if measurement.limit_us else None,
        **measurement.details,
    }


def show_measured(console: Console, rows: Sequence[Row]) -> None:
    peers = list(dict.fromkeys(name for row in rows for name in row["peers_us"]))
    headings = (*_NAMING, "µs", *(f"{name} µs" for name in peers), "speed-up", "CANN µs", "GB/s", "TFLOPS", "limit")
    cells = [
        (
            *_naming(row),
            figure(row["time_us"], ",.1f"),
            *(figure(row["peers_us"].get(name), ",.1f") for name in peers),
            figure(row["speedup"], ".2f", "×"),
            figure(row.get("cann_us"), ",.1f"),
            figure(row["gbps"], ",.0f"),
            figure(row["tflops"], ",.1f") if row["flops"] > 10 * row["bytes"] else "",
            figure(row["share_of_limit"], ".0%", f" of {row['limit']}"),
            _megabytes(row.get("workspace_bytes")),
        )
        for row in rows
    ]
    console.print(report.table((*headings, "workspace MB"), cells, left=4))
    _show_source(console, rows)


def show_modelled(console: Console, rows: Sequence[Row]) -> None:
    headings = (*_NAMING, "estimate µs", "CANN µs", "bound by", "traffic ratio", "spills", "buffer bytes", "limit")
    cells = [
        (
            *_naming(row),
            figure(row["estimate_us"], ",.1f"),
            figure(row.get("cann_us"), ",.1f"),
            row["estimate_bound_by"],
            figure(row["traffic_ratio"], ".2f"),
            str(row["spills"]),
            figure(row["buffer_bytes"], ","),
            figure(row["limit_us"] / row["estimate_us"], ".0%", f" of {row['limit']}"),
            _megabytes(row["workspace_bytes"]),
        )
        for row in rows
    ]
    console.print(report.table((*headings, "workspace MB"), cells, left=4))
    console.print(
        f"Estimates are modelled, for {rows[0]['vector_cores']} vector cores (--chip) and "
        f"{rows[0]['assumed_gbps']:g} GB/s of memory (--bandwidth). "
        f"They leave out the fixed cost of each launch, which is thought to be about {rows[0]['launch_us']:g} µs."
    )
    _show_source(console, rows)
    console.print()
    _show_model(console, rows)


def _show_model(console: Console, rows: Sequence[Row]) -> None:
    """What each estimate was made from."""
    pipes = ("load", "vector", "l1", "cube", "store")
    headings = ("op", "case", "tiling", "launches", "tasks", "cycles", *pipes, "least MB", "copied MB")
    cells = [
        (
            row["op"],
            row["case"],
            "; ".join(tiling["from"] for tiling in row["tilings"]),
            str(row["launches"]),
            str(row["tasks"]),
            figure(row["cycles"], ","),
            *(figure(row["pipes"].get(pipe), ".0%") for pipe in pipes),
            figure(row["bytes"] / 1e6, ",.1f"),
            figure(row["copied_bytes"] / 1e6 or None, ",.2f"),
            figure(row["example_cycles"], ","),
        )
        for row in rows
    ]
    console.print(report.table((*headings, "cycles in example tiles"), cells, left=3))
    for row in rows:
        if row["launches"] > 1:
            each = (f"{launch['kernel']} {_megabytes(launch['workspace_bytes'])}" for launch in row["per_launch"])
            console.print(f"{row['op']} {row['case']}, workspace MB by launch: {', '.join(each)}")


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.1f}"


def _naming(row: Row) -> tuple[str, ...]:
    return row["op"], row["case"], shape_name(row["shape"]), row["dtype"]


def _show_source(console: Console, rows: Sequence[Row]) -> None:
    for source in {row["cann_source"] for row in rows if row.get("cann_us")}:
        console.print(f"CANN's times: {source}.")
