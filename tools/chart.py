"""The chart of the README: rltask's lead over the fastest peer, at each point of the grid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

_TITLES = {
    "slices": "Slices",
    "transitions": "Transitions",
    "prioritized": "Prioritized, with update",
}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_RANDOM = {"color": "0.3", "marker": "x"}


def _dot(colour: str, is_one_writer: bool = True) -> dict[str, Any]:
    return {"color": colour, "marker": "o", "markerfacecolor": colour if is_one_writer else "none"}


def draw(results: Sequence[Any], path: Path) -> None:
    """Takes bench_grid's results. Each batch size has a column, in which the stores grow."""
    grid = [result.point for result in results if not result.point.is_random]
    rows, steps, _, batches, _ = (sorted(set(axis)) for axis in zip(*grid, strict=True))
    colours = dict(zip(rows, _COLOURS * len(rows), strict=False))
    kinds = list(dict.fromkeys(result.kind for result in results))
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for kind, axes in zip(kinds, panels, strict=True):
        own = [result for result in results if result.kind == kind]
        for point, lead in ((result.point, result.lead) for result in own):
            if point.is_random:
                axes.plot(len(batches), lead, markersize=5, **_RANDOM)
            else:
                x = batches.index(point.batch) + 0.7 * (
                    (steps.index(point.steps) + 0.5) / len(steps) - 0.5
                )
                axes.plot(x, lead, markersize=5, **_dot(colours[point.row], point.writers == 1))
        axes.axhline(1, color="black", linewidth=1)
        axes.axhline(np.median([result.lead for result in own]), color="0.4", linestyle=":")
        axes.set(title=_TITLES[kind], yscale="log", xlim=(-0.5, len(batches) + 0.5))
        axes.set_xticks(range(len(batches) + 1), [*(f"{n:,}" for n in batches), "random"])
        axes.grid(axis="y", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    limits, ticks = panels[0].get_ylim(), [0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50]
    panels[0].set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    panels[0].set(ylim=limits, ylabel="Speed over the fastest peer's")
    panels[0].minorticks_off()
    figure.supxlabel(
        f"Batch size. Within each, stores of {steps[0]:,} to {steps[-1]:,} steps.", size="medium"
    )
    keys = {f"Rows of {row:,} B": _dot(colour) for row, colour in colours.items()}
    keys |= {f"{max(point.writers for point in grid):,} writers": _dot("0.3", False)}
    keys |= {"Random sizes": _RANDOM, "Median": {"color": "0.4", "linestyle": ":"}}
    handles = [
        Line2D([], [], label=name, **{"linestyle": ""} | look) for name, look in keys.items()
    ]
    tight = {"columnspacing": 1.2, "handletextpad": 0.3, "frameon": False}
    figure.legend(handles=handles, loc="outside upper center", ncols=len(keys), **tight)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
