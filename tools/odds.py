"""Draws the picture of docs/sequences.md: how often each step comes in a store's own batches."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rltask

STEPS, LENGTH, STRIDE = 100, 32, 16


def main() -> None:
    store, zeros = rltask.ReplayStore(seed=0), np.zeros(STEPS)
    store.add(rltask.Trajectory.from_arrays(np.zeros(STEPS + 1), zeros, zeros, terminated=True))
    shape = 4096, LENGTH
    streams = {
        'starts="inside"': store.slices(*shape),
        'starts="any"': store.slices(*shape, starts="any"),
        'starts="fair"': store.slices(*shape, starts="fair"),
        f"stride={STRIDE}": store.slices(*shape, stride=STRIDE),
        f'starts="any", stride={STRIDE}': store.slices(*shape, starts="any", stride=STRIDE),
        "packed": store.packed(*shape),
    }
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for axes, (name, stream) in zip(panels, streams.items(), strict=True):
        batches = list(itertools.islice(stream, 100))
        counts = sum(np.bincount(b.step_numbers[b.mask > 0], minlength=STEPS) for b in batches)
        padding, odds = 1 - np.mean([b.mask.mean() for b in batches]), counts / counts.mean()
        axes.stairs(odds, fill=True, color="#0072b2")
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=name, xlim=(0, STEPS), ylim=(0, 1.9), yticks=[0, 0.5, 1, 1.5])
        axes.text(STEPS / 2, 1.68, f"last step {odds[-1]:.2f}, padding {padding:.0%}", ha="center")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Step of an episode of {STEPS}, drawn in rows of {LENGTH}", size="medium")
    figure.supylabel("Times drawn, over the average step's", size="medium")
    figure.savefig(Path(__file__).parent.parent / "docs/sequences.png", dpi=110)


if __name__ == "__main__":
    main()
