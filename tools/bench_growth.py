"""Times a draw, an add, a prune and an incremental save as the store grows, interleaved."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timing
from workloads import W4, episodes

import rltask
from rltask.samplers import Prioritized

SIZES = [
    (10**4, 10),
    (10**5, 10),
    (10**6, 10),
    (10**7, 10),
    (10**7, 100),
    (10**7, 1000),
    (10**7, 10**4),
]
LENGTH, ROUNDS = 100, 31
ARRAYS = next(episodes(W4._replace(episode_lengths=(LENGTH, LENGTH))))
EPISODE = rltask.Trajectory.from_arrays(**ARRAYS, terminated=True)
SMALL_EPOCH = [EPISODE] * 10


def filled(steps: int, n_epochs: int, spare: int = 0, **options: Any) -> rltask.ReplayStore:
    """Its `spare` oldest epochs are small ones besides, so that each size prunes the same."""
    store = rltask.ReplayStore(seed=0, **options)
    for epoch in range(spare):
        store.add(SMALL_EPOCH, epoch)
    for i in range(steps // LENGTH):
        store.add(EPISODE, spare + i * n_epochs * LENGTH // steps)
    return store


def quick_calls(steps: int, n_epochs: int) -> dict[str, Callable[[], Any]]:
    """Those that a loop makes at every step. A step cap keeps the store at its size."""
    store = filled(steps, n_epochs, max_replay_steps=steps)
    writer, observation, action = store.writer(), ARRAYS["observations"][0], ARRAYS["actions"][0]
    writer.reset(observation)
    ends = itertools.cycle([False] * (LENGTH - 1) + [True])

    def step() -> None:
        writer.step(action, 1.0, observation, terminated=(has_ended := next(ends)))
        if has_ended:
            writer.reset(observation)

    uniform, by_priority = (store.transitions(64, sampler=s) for s in (None, Prioritized()))
    return {
        "Draw 64": uniform.__next__,
        "Add a step": step,
        "Both": lambda: (step(), next(uniform)),
        "Both, by priority": lambda: (step(), next(by_priority)),
    }


def epoch_calls(steps: int, n_epochs: int, path: Path) -> dict[str, Callable[[], Any]]:
    """Those that it makes once an epoch. Each round adds, prunes and saves 1,000 steps."""
    store = filled(steps, n_epochs, spare=ROUNDS)
    store.save(path)
    batches, oldest, newest = store.slices(64, 8), itertools.count(), itertools.count(10**6)
    next(batches)
    return {
        "Add an epoch": lambda: store.add(SMALL_EPOCH, next(newest)),
        "Prune one": lambda: store.remove_epoch(next(oldest)),
        "Next draw": batches.__next__,
        "Save": lambda: store.save(path),
    }


def main() -> None:
    times: dict[tuple[Any, str], Any] = {}
    stores = {size: quick_calls(*size) for size in SIZES}
    for name in stores[SIZES[0]]:
        calls = {(size, name): own[name] for size, own in stores.items()}
        times |= timing.interleaved(calls, rounds=11, turn=0.01)
    with tempfile.TemporaryDirectory() as folder:
        stores = {size: epoch_calls(*size, Path(folder, str(size), "store.pkl")) for size in SIZES}
        for _, (size, own) in itertools.product(range(ROUNDS), stores.items()):
            for name, call in own.items():
                start = time.perf_counter()
                call()
                times.setdefault((size, name), []).append((time.perf_counter() - start) * 1e6)
    names = list(dict.fromkeys(name for _, name in times))
    print(f"| Steps | Epochs | {' | '.join(names)} |\n{'|---' * (2 + len(names))}|")
    for size in SIZES:
        cells = " | ".join(timing.shown(np.median(times[size, name])) for name in names)
        print(f"| {size[0]:,} | {size[1]:,} | {cells} |")


if __name__ == "__main__":
    main()
