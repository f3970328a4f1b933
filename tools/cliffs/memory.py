"""Memory over the data's bytes, and the times of vector steps, in fresh processes."""

import functools
import itertools
import time

import numpy as np
import resident
from workloads import ATARI, CARTPOLE, FRAME, MUJOCO, Workload, empty_task, fill

import rltask
from cliffs import CAP, Table, endless_steps, row_bytes
from rltask.samplers import Prioritized

TURNOVERS, REPEATS, WRITERS = 3, 3, 250


def stepped(n_envs: int, n_leaves: int) -> tuple[float, np.ndarray]:
    """Returns the peak memory over the data, and each step's seconds as the store turns over."""
    steps, cap = endless_steps(MUJOCO, n_envs), CAP // 5 if n_leaves else CAP
    first = next(steps)
    size, steps = (
        row_bytes(first) + 4 * n_leaves,
        list(itertools.islice(steps, TURNOVERS * cap // n_envs)),
    )
    extras = {f"x{i}": first["reward"].copy() for i in range(n_leaves)} or None
    times, growth = np.ones(len(steps)), resident.watch()
    store = rltask.ReplayStore(max_replay_steps=cap)
    writer = store.writer(n_envs)
    writer.reset(first["new_observation"])
    writer.step(**first, extras=extras)  # It makes the columns.
    for t, step in enumerate(steps):
        start = time.perf_counter()
        writer.step(**step, extras=extras)
        times[t] = time.perf_counter() - start
    next(store.transitions(256))
    assert store.n_steps == cap
    return growth() / (cap * size), times


def environments(n_envs: int, n_leaves: int = 0) -> tuple[float, ...]:
    """A step counts with its least time in some runs, which leaves out the machine's own stalls."""
    sizes, runs = zip(
        *(resident.fresh(stepped, n_envs, n_leaves) for _ in range(REPEATS)), strict=True
    )
    times = np.min(runs, axis=0)
    filling, full = np.split(times, [len(times) // TURNOVERS])
    median = np.median(times)
    return max(sizes), full.mean() / n_envs * 1e9, filling.max() / median, full.max() / median


def by_epochs(workload: Workload) -> list[float]:
    task, growth, ratios = empty_task(n_replay_epochs=50), resident.watch(), []
    for turn in range(TURNOVERS):
        size = fill(task, workload, first_epoch=50 * turn)
        next(task.store.slices(workload.batch_size, 32))
        ratios.append(growth() / size)
    return [ratios[0], ratios[-1]]


def stacked_frames() -> list[float]:
    store = rltask.ReplayStore(max_replay_steps=ATARI.steps, stack=4)
    frame, writer, ratios = np.ones(FRAME, np.uint8), store.writer(), []
    batches, growth = store.transitions(32, sampler=Prioritized()), resident.watch()
    for t in range(TURNOVERS * ATARI.steps):
        if t % 1000 == 0:
            writer.reset(frame)
        writer.step(0, 1.0, frame)
        if t % 1000 == 999:
            store.update_priorities(next(batches).keys, 0.5)
            ratios.append(growth() / (ATARI.steps * frame.nbytes))
    return [ratios[len(ratios) // TURNOVERS - 1], ratios[-1]]


def short_episodes(length: int, cap: int, n_streams: int) -> list[float]:
    """The data has each episode's final observation too. The first stream goes by priority."""
    store, steps = rltask.ReplayStore(max_replay_steps=cap), endless_steps(MUJOCO, WRITERS, length)
    first, writer, ratios = next(steps), store.writer(WRITERS), []
    size = cap * (row_bytes(first) + first["new_observation"][0].nbytes / length)
    streams = [
        store.transitions(32, sampler=Prioritized()),
        store.transitions(32),
        store.transitions(32, n_step=3),
    ]
    streams += [store.slices(32, n) for n in (1, 8, 32)]
    growth = resident.watch()
    writer.reset(first["new_observation"])
    for _ in range(TURNOVERS * 10):
        for step in itertools.islice(steps, cap // WRITERS // 10):
            writer.step(**step)
        batches = [next(stream) for stream in streams[:n_streams]]
        store.update_priorities(batches[0].keys, 0.5)
        ratios.append(growth() / size)
    return [ratios[9], ratios[-1]]


_STORES = {
    "MuJoCo, added by episodes and pruned by epochs": (by_epochs, MUJOCO),
    "CartPole, likewise": (by_epochs, CARTPOLE),
    "Atari, by steps, with stacks and priorities": (stacked_frames,),
    "MuJoCo, in 50,000 episodes of 10 from 250 writers, with priorities": (
        short_episodes,
        10,
        CAP // 2,
        1,
    ),
    "MuJoCo, in 500,000 episodes of one step, with six streams": (short_episodes, 1, CAP // 2, 6),
}
TABLES = [
    Table(
        (
            "Environments",
            "Memory over the data",
            "ns for each environment",
            "Slowest step over the median, while filling",
            "Once full",
        ),
        {f"{n:,}": functools.partial(environments, n) for n in (256, 1024, 16384)}
        | {"4,096, with 200 more leaves": functools.partial(environments, 4096, 200)},
    ),
    Table(
        ("Memory over the data", "When first full", "At most, in two more turnovers"),
        {name: functools.partial(resident.fresh, *call) for name, call in _STORES.items()},
    ),
]
