"""A bar chart of benchmark rows: our time beside each peer's."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from tilebook.core.dtypes import shape_name
from tilebook.report import Row


def save(rows: Sequence[Row], path: str, title: str) -> None:
    peers = list(dict.fromkeys(name for row in rows for name in row["peers_us"]))
    figure = Figure(figsize=(10, 1.5 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / (len(peers) + 1)
    for index, name in enumerate(["tilebook", *peers]):
        speeds = [row["time_us"] / row["peers_us"].get(name, float("inf")) if index else 1.0 for row in rows]
        axes.barh([i + index * height for i in range(len(rows))], speeds, height, label=name)
    axes.set_yticks(range(len(rows)), [f"{r['op']} {shape_name(r['shape'])} {r['dtype']}" for r in rows])
    axes.invert_yaxis()
    axes.set_xlabel(f"speed relative to tilebook ({rows[0]['basis']})")
    axes.set_title(title, fontsize=9)
    axes.legend()
    figure.savefig(path, dpi=110, format="png")
