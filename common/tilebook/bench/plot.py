"""A chart of benchmark rows: our speed beside each peer's, and our share of the limit."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tilebook import files
from tilebook.contract.dtypes import shape_name
from tilebook.report import Row

COLOURS = ("#2a78d6", "#9a9a9a", "#e8862a", "#2e9e5b", "#9467bd")  # ours first


def save(rows: Sequence[Row], path: str, title: str) -> None:
    rows = [_by_estimate(row) if "estimate_us" in row else row for row in rows]
    names = ["tilebook", *dict.fromkeys(name for row in rows for name in row["peers_us"])]
    figure = Figure(figsize=(11, 1.4 + 0.16 * (len(names) + 0.7) * len(rows)), layout="constrained")
    speed, share = figure.subplots(1, 2, sharey=True, width_ratios=(2.2, 1))

    height = 0.84 / len(names)
    for index, name in enumerate(names):
        times = {i: row["peers_us"].get(name) if index else row["time_us"] for i, row in enumerate(rows)}
        times = {i: time for i, time in times.items() if time}
        places = [i + (index + 0.5) * height - 0.42 for i in times]
        speeds = [rows[i]["time_us"] / time for i, time in times.items()]
        bars = speed.barh(places, speeds, height, color=COLOURS[index % len(COLOURS)], label=name)
        speed.bar_label(bars, [f"{time:,.1f} µs" for time in times.values()], padding=3, fontsize=7)
    speed.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=8)
    speed.set_ylim(len(rows) - 0.5, -0.5)
    speed.set_xlabel(f"speed relative to tilebook ({rows[0]['basis']}; longer is faster)")

    bars = share.barh(range(len(rows)), [row["share_of_limit"] or 0 for row in rows], 0.5, color=COLOURS[0])
    labels = [f"{row['share_of_limit']:.0%} of {row['limit']}" if row["share_of_limit"] else "" for row in rows]
    share.bar_label(bars, labels, padding=3, fontsize=7)
    share.xaxis.set_major_formatter(PercentFormatter(1))
    share.set_xlabel("tilebook's share of the limit")
    share.tick_params(left=False)

    for axes, room in (speed, 0.13), (share, 0.45):
        axes.margins(x=room)  # for the labels
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title.replace("$", r"\$"), fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    with files.whole(path) as draft:
        figure.savefig(draft, dpi=100, format="png")


def _by_estimate(row: Row) -> Row:
    """The model's own time can be shorter than memory allows, so the chart shows the estimate."""
    peers = row["peers_us"] | ({"CANN (measured)": row["cann_us"]} if row.get("cann_us") else {})
    time = row["estimate_us"]
    return row | {"time_us": time, "peers_us": peers, "share_of_limit": row["limit_us"] / time}


def _label(row: Row) -> str:
    return f"{row['op']} {row['case']}\n{shape_name(row['shape'])} {row['dtype']}".replace("$", r"\$")
