"""The benchmark's rows and table, the same for every mode."""

from collections.abc import Sequence

from rich.console import Console

from tilebook import report
from tilebook.bench.measurement import Measurement
from tilebook.contract.dtypes import shape_name
from tilebook.report import Row, figure


def figures(measurement: Measurement, traffic: int, flops: int, modelled: bool) -> Row:
    time, peers = measurement.time_us, measurement.peers_us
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


def show(console: Console, rows: Sequence[Row]) -> None:
    rows = [row for row in rows if "time_us" in row]
    peers = list(dict.fromkeys(name for row in rows for name in row["peers_us"]))
    headings = ("op", "case", "shape", "dtype", "cycles", "µs", *(f"{name} µs" for name in peers))
    cells = [
        (
            row["op"],
            row["case"],
            shape_name(row["shape"]),
            row["dtype"],
            figure(row.get("cycles"), ","),
            figure(row["time_us"], ",.1f", "*" if row.get("below_memory_floor") else ""),
            *(figure(row["peers_us"].get(name), ",.1f") for name in peers),
            figure(row["speedup"], ".2f", "×"),
            figure(row["gbps"], ",.0f"),
            figure(row["tflops"], ",.1f") if row["flops"] > 10 * row["bytes"] else "",
            figure(row["share_of_limit"], ".0%", f" of {row['limit']}"),
        )
        for row in rows
    ]
    console.print(report.table((*headings, "speed-up", "GB/s", "TFLOPS", "limit"), cells, left=4))
    modelled = [row for row in rows if row["basis"] == "modelled"]
    if modelled:
        _show_pipes(console, modelled)


def _show_pipes(console: Console, rows: Sequence[Row]) -> None:
    pipes = ("load", "vector", "l1", "cube", "store")
    cells = [
        (
            row["op"],
            row["case"],
            row["bound_by"],
            "; ".join(tiling["from"] for tiling in row["tilings"]),
            str(row["tasks"]),
            *(figure(row["pipes"].get(pipe), ".0%") for pipe in pipes),
            figure(row["bytes"] / 1e6, ",.1f"),
            figure(row["flops"] / 1e9, ",.2f"),
        )
        for row in rows
    ]
    console.print()
    console.print(report.table(("op", "case", "bound by", "tiling", "tasks", *pipes, "MB", "GFLOP"), cells, left=4))
    console.print(
        f"All modelled, none measured. Limits assume {rows[0]['assumed_gbps']:g} GB/s of memory (--bandwidth)."
    )
    if any(row["below_memory_floor"] for row in rows):
        console.print(
            "* Below the memory floor: the model has no shared bandwidth limit, so expect a chip to be slower."
        )
