"""The chart of the README: how much longer each peer takes than rltask."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

_LOOKS = {
    "Flashbax": ("#0072b2", "o"),
    "cpprb": ("#d55e00", "s"),
    "TorchRL": ("#009e73", "^"),
    "SB3": ("#cc79a7", "D"),
}
_TITLES = {
    "W1": "256 slices of 32 (W1)",
    "W2": "256 transitions (W2)",
    "W3a": "32 slices of frames (W3a)",
    "W3b, stack first": "32 frame stacks, axis first (W3b)",
    "W3b, stack last": "32 frame stacks, axis last (W3b)",
    "W4": "64 padded episodes (W4)",
    "W5": "256 by priority, and update (W5)",
    "Add a step of 16": "Add a step of 16 environments",
}


def draw(slowdowns: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Takes each peer's time over ours, by workload."""
    figure = Figure(figsize=(8, 1.3 + 0.3 * len(slowdowns)), layout="constrained")
    axes = figure.subplots()
    for peer, (colour, marker) in _LOOKS.items():
        points = [(own[peer], y) for y, own in enumerate(slowdowns.values()) if peer in own]
        if points:
            axes.scatter(*zip(*points, strict=True), c=colour, marker=marker, label=peer, zorder=2)
    axes.axvline(1, color="black", label="rltask")
    axes.set_xscale("log")
    ticks = [1, 1.5, 2, 3, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(slowdowns)), [_TITLES.get(name, name) for name in slowdowns])
    axes.invert_yaxis()
    axes.set_xlabel("Time over rltask's. Further right is slower.")
    axes.grid(color="0.9")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
