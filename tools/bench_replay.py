"""Measures resident memory under a step cap: on real Pong, and over many turnovers. Linux only."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from bench_store import resident

import rltask
from rltask.samplers import Prioritized

CAPACITY, TURNOVERS = 100_000, 20
FRAME_BYTES = 84 * 84


def pong() -> list[float]:
    """Returns the resident growth per step held, in frames: when full, and at most after that."""
    options = {"num_stacked_frames": 4, "max_replay_steps": CAPACITY, "seed": 0}
    task = rltask.RLTask("PongNoFrameskip-v4", [], **options)
    rng, batches = np.random.default_rng(0), task.store.transitions(32, sampler=Prioritized())
    before, sizes = resident(), []
    for _ in range(125):
        task.collect_steps(lambda *_: (rng.integers(6, size=1), None), CAPACITY // 100)
        assert next(batches).observations.shape == (32, 84, 84, 4)
        sizes.append((resident() - before) / (CAPACITY * FRAME_BYTES))
    return [sizes[99], max(sizes[99:])]


def turnovers(length: int | None, n_writers: int) -> list[float]:
    """Returns the most resident growth, in MB, during each turnover of the store."""
    store = rltask.ReplayStore(max_replay_steps=CAPACITY, seed=0)
    batches = store.transitions(32, n_step=3, sampler=Prioritized())
    observation, writers = np.ones(64, np.float32), [store.writer() for _ in range(n_writers)]
    for writer in writers:
        writer.reset(observation)
    before, sizes = resident(), []
    for t, writer in zip(range(CAPACITY * TURNOVERS), itertools.cycle(writers), strict=False):
        has_ended = length is not None and t // n_writers % length == length - 1
        writer.step(0, 1.0, observation, terminated=has_ended)
        if has_ended:
            writer.reset(observation)
        if t % 500 == 499:
            store.update_priorities(next(batches).keys, 0.5)
            sizes.append((resident() - before) / 1e6)
    return np.reshape(sizes, (TURNOVERS, -1)).max(axis=1).tolist()


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        print("| Episodes | Writers | Most MB in turnovers 2 to 5 | 6 to 10 | 11 to 20 |")
        print("|---|---|---|---|---|")
        for length, n_writers in ((10, 1), (None, 1), (10, 8)):
            sizes = fresh.submit(turnovers, length, n_writers).result()
            peaks = " | ".join(f"{max(sizes[a:b]):.1f}" for a, b in ((1, 5), (5, 10), (10, 20)))
            print(f"| {f'{length} steps' if length else 'Endless'} | {n_writers} | {peaks} |")
        full, most = fresh.submit(pong).result()
        print(f"\nPong: {full:.3f} frames a step when full, and at most {most:.3f} under eviction.")


if __name__ == "__main__":
    main()
