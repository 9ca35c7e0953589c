"""The benchmark's rows, and their tables."""

import math
from collections.abc import Iterator, Sequence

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
    row = {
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
    return row | {"over_limit": _over_limit(row)}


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
    _show_remarks(console, rows)


def show_modelled(console: Console, rows: Sequence[Row]) -> None:
    times = "estimate µs", "cores µs", "memory µs", "CANN µs"
    headings = (*_NAMING, *times, "bound by", "traffic ratio", "spills", "limit")
    cells = [
        (
            *_naming(row),
            *(figure(row.get(key), ",.1f") for key in ("estimate_us", "cores_us", "memory_us", "cann_us")),
            row["estimate_bound_by"],
            figure(row["traffic_ratio"], ".2f"),
            str(row["spills"]),
            figure(row["limit_us"] / row["estimate_us"], ".0%", f" of {row['limit']}"),
        )
        for row in rows
    ]
    console.print(report.table(headings, cells, left=4))
    console.print(
        f"Estimates are modelled, for {rows[0]['vector_cores']} vector cores (--chip) and "
        f"{rows[0]['assumed_gbps']:g} GB/s of memory (--bandwidth). "
        f"They leave out the fixed cost of each launch, which is thought to be about {rows[0]['launch_us']:g} µs."
    )
    _show_source(console, rows)
    console.print()
    _show_model(console, rows)
    if len(rows) == 1:
        _show_launches(console, rows[0]["per_launch"])
    _show_remarks(console, rows)


def _show_model(console: Console, rows: Sequence[Row]) -> None:
    """What each estimate was made from."""
    pipes = ("load", "vector", "l1", "cube", "store")
    sizes = "buffer bytes", "workspace MB", "least MB", "copied MB"
    headings = ("op", "case", "tiling", "launches", "batches", "tasks", "cycles", *pipes, *sizes)
    cells = [
        (
            row["op"],
            row["case"],
            "; ".join(tiling["from"] for tiling in row["tilings"]),
            str(row["launches"]),
            str(row["batches"]),
            str(row["tasks"]),
            figure(row["cycles"], ","),
            *(figure(row["pipes"].get(pipe), ".0%") for pipe in pipes),
            figure(row["buffer_bytes"], ","),
            _megabytes(row["workspace_bytes"]),
            figure(row["bytes"] / 1e6, ",.1f"),
            figure(row["copied_bytes"] / 1e6 or None, ",.2f"),
            figure(row["example_cycles"], ","),
        )
        for row in rows
    ]
    console.print(report.table((*headings, "cycles in example tiles"), cells, left=3))


def _show_launches(console: Console, launches: Sequence[Row]) -> None:
    """A line for each of several launches, and one for each stage of a launch that has several."""
    levels = " .:-=+*%#" if console.options.ascii_only else " ▁▂▃▄▅▆▇█"
    cells = []
    for launch in launches:
        stages = launch["stages"] if len(launch["stages"]) > 1 else []
        times = figure(launch["cores_us"], ",.1f"), figure(launch["memory_us"], ",.1f")
        sizes = str(launch["batches"]), _megabytes(launch["workspace_bytes"])
        cells.append((launch["kernel"], "", "", str(launch["tasks"]), *times, *sizes))
        for stage in stages:
            bar = "".join(levels[min(math.ceil(8 * share), 8)] for share in stage["occupancy"])
            figures = str(stage["tasks"]), figure(stage["us"], ",.1f"), "", "", ""
            cells.append((f"  {stage['name']}", stage["cores"], f"|{bar}|", *figures))
    if len(cells) > 1:
        headings = "launch, and its stages", "on", "cores in use, over the launch's time", "tasks", "cores µs"
        console.print()
        console.print(report.table((*headings, "memory µs", "batches", "workspace MB"), cells, left=3))


def _show_remarks(console: Console, rows: Sequence[Row]) -> None:
    lines = [f"{row['op']} {row['case']}: {remark}" for row in rows for remark in _remarks(row, len(rows) == 1)]
    if len(rows) > 1 and any(len(launch["stages"]) > 1 for row in rows for launch in row.get("per_launch", ())):
        lines.append("Name one operator and one --case to see a kernel's stages.")
    if lines:
        console.print("", *lines, sep="\n")


def _remarks(row: Row, alone: bool) -> Iterator[str]:
    launches = row.get("per_launch", ())
    if idle := row.get("idle"):
        where = f" in {idle['kernel']}" if len(launches) > 1 else ""
        yield f"idle cores{where}, {idle['cause']}: {idle['evidence']}. {idle['advice']}"
    yield from dict.fromkeys(launch["spill_warning"] for launch in launches if launch["spill_warning"])
    if row.get("over_limit"):
        yield f"over 100% of the limit: {row['over_limit']}"
    if len(launches) > 1 and not alone:
        each = (f"{launch['kernel']} {_megabytes(launch['workspace_bytes'])}" for launch in launches)
        yield f"workspace MB by launch: {', '.join(each)}"


def _over_limit(row: Row) -> str | None:
    """How a call can be faster than its limit. The limit is the spec's work at a rate, so one of the two is off."""
    if not row["limit_us"] or round(row["limit_us"] / row.get("estimate_us", row["time_us"]), 2) <= 1:
        return None
    if row["limit"] in ("vector", "cube", "matmul"):
        rate = {"matmul": "this shape runs faster than the square product that the limit was measured on"}.get(
            row["limit"], "its dtype has a higher peak than the limit's"
        )
        rate += ", or the model prices an operation too low" * (row["basis"] == "modelled")
        return f"the spec counts {row['flops']:,} flops. Either the kernel does fewer, or {rate}."
    if row["basis"] == "modelled":
        return (
            f"the spec counts {row['bytes']:,} bytes, and the kernel takes fewer through memory. If it rightly skips "
            "some, such as masked rows, give the spec a least_bytes."
        )
    rate = (
        "--bandwidth is too low"
        if row["limit"] == "memory"
        else f"its mix of reads and writes beats a {row['limit']}'s"
    )
    return f"the spec counts {row['bytes']:,} bytes. Either the kernel skips some, or the cache serves some, or {rate}."


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.1f}"


def _naming(row: Row) -> tuple[str, ...]:
    return row["op"], row["case"], shape_name(row["shape"]), row["dtype"]


def _show_source(console: Console, rows: Sequence[Row]) -> None:
    for source in {row["cann_source"] for row in rows if row.get("cann_us")}:
        console.print(f"CANN's times: {source}.")
