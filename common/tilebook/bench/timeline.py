"""A picture of where the modelled time goes."""

import json

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilebook import files, report
from tilebook.ascend.costmodel import Modelled
from tilebook.bench import stages
from tilebook.tiling import chip

COLOURS = {"load": "#2a78d6", "vector": "#e8862a", "l1": "#8e6bbf", "cube": "#d1383d", "store": "#2e9e5b"}


def save_picture(modelled: Modelled, path: str, title: str) -> None:
    """Every core that worked, with a lane for each pipe; the busiest core of each kind, enlarged; and the stages."""
    lanes: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for core, pipe, start, end in modelled.spans:
        span = start / chip.CYCLES_PER_US, (end - start) / chip.CYCLES_PER_US
        lanes.setdefault(core, {}).setdefault(pipe, []).append(span)
    lanes = {core: lanes[core] for core in sorted(lanes, key=lambda core: int(core.split()[1]))}
    lanes = {core: {pipe: pipes[pipe] for pipe in COLOURS if pipe in pipes} for core, pipes in lanes.items()}

    staged = [(launch.start, stage) for launch in modelled.launches for stage in stages.of(launch)]
    heights = (4, 1.2, 0.2 * len(staged)) if len(staged) > 1 else (4, 1.2)
    figure = Figure(figsize=(11, 1.45 * sum(heights)), layout="constrained")
    cores, detail, *by_stage = panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for axes in by_stage:
        _draw_stages(axes, staged)
    for row, pipes in enumerate(lanes.values()):
        height = 0.9 / len(pipes)
        for lane, (pipe, spans) in enumerate(pipes.items()):
            cores.broken_barh(spans, (row - 0.45 + lane * height, height), color=COLOURS[pipe], linewidth=0)
    every = max(1, len(lanes) // 12)
    cores.set_yticks(range(0, len(lanes), every), list(lanes)[::every])
    cores.set_ylim(len(lanes) - 0.5, -0.5)
    cores.set_title(f"{title}: {modelled.cycles:,} cycles in {modelled.tasks} tasks (modelled)".replace("$", r"\$"))

    by_work = sorted(lanes, key=lambda core: sum(width for spans in lanes[core].values() for _, width in spans))
    busiest = {core.split()[0]: core for core in by_work}
    shown = [(core, pipe) for core in busiest.values() for pipe in lanes[core]]
    for row, (core, pipe) in enumerate(shown):
        detail.broken_barh(lanes[core][pipe], (row - 0.4, 0.8), color=COLOURS[pipe], edgecolor="white", linewidth=0.3)
    detail.set_yticks(range(len(shown)), [f"{core} {pipe}" for core, pipe in shown])
    detail.invert_yaxis()
    detail.set_xlim(0, modelled.microseconds)
    panels[-1].set_xlabel("µs")
    key = [Patch(color=COLOURS[pipe], label=f"{pipe}: {share:.0%} busy") for pipe, share in modelled.usage.items()]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    with files.whole(path) as draft:
        figure.savefig(draft, dpi=100, format="png")


def _draw_stages(axes: Axes, staged: list[tuple[int, stages.Stage]]) -> None:
    rate = chip.CYCLES_PER_US
    for row, (start, stage) in enumerate(staged):
        spans = [((start + task.start) / rate, (task.end - task.start) / rate) for task in stage.tasks]
        colours = [COLOURS[task.cores] for task in stage.tasks]
        axes.broken_barh(spans, (row - 0.4, 0.8), color=colours, linewidth=0)
    axes.set_yticks(range(len(staged)), [stage.name.replace("$", r"\$") for _, stage in staged], fontsize=8)
    axes.invert_yaxis()


def save_trace(modelled: Modelled, path: str) -> None:
    report.write(path, json.dumps({"traceEvents": modelled.trace}))
