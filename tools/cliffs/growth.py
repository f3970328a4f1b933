"""What ten times the steps, episodes, epochs or environments costs."""

import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import resident
import timing
from workloads import CARTPOLE, episodes

import rltask
from cliffs import Table, endless_steps, vector_steps
from rltask import ReplayStore
from rltask.samplers import Passes, Prioritized

Call = Callable[[], Any]
LENGTH, BATCH = 10, 32
ARRAYS = next(episodes(CARTPOLE._replace(episode_lengths=(LENGTH, LENGTH))))
EPISODE = rltask.Trajectory.from_arrays(**ARRAYS, terminated=True)
STEP = ARRAYS["actions"][0], 1.0, ARRAYS["observations"][0]


class Filled(NamedTuple):
    store: ReplayStore
    writer: rltask.Writer  # Of one environment, in mid-episode.
    others: rltask.Writer | None = None


def _begun(store: ReplayStore, others: rltask.Writer | None = None) -> Filled:
    writer = store.writer()
    writer.reset(STEP[-1])
    return Filled(store, writer, others)


def of_steps(n: int) -> Filled:
    """One endless episode under a cap, in which every return depends on the newest reward."""
    filled = _begun(ReplayStore(gamma=1, max_replay_steps=n))
    steps = vector_steps(CARTPOLE, 1000, length=10**18)
    for _ in range(n // 1000):
        filled.writer.rollout(**steps)
    return filled


def of_episodes(n: int, has_own_epochs: bool = False) -> Filled:
    store = ReplayStore()
    for i in range(n):
        store.add(EPISODE, i * has_own_epochs)
    return _begun(store)


def of_environments(n: int) -> Filled:
    store, steps = ReplayStore(), vector_steps(CARTPOLE, 2 * LENGTH, n, length=LENGTH)
    writer = store.writer(n)
    writer.reset(steps["reset_observation"][0])
    for t in range(2 * LENGTH):
        writer.step(**{name: rows[t] for name, rows in steps.items()})
    return _begun(store, writer)


# How a store is filled, and the smaller size for a turn and for a call on all of it.
SHAPES = {
    "Steps": (of_steps, 100_000, 20_000),
    "Episodes": (of_episodes, 10_000, 2_000),
    "Epochs": (functools.partial(of_episodes, has_own_epochs=True), 10_000, 100),
    "Environments": (of_environments, 1_600, 400),
}


@functools.cache
def filled(shape: str, n: int) -> Filled:
    return SHAPES[shape][0](n)


def by_priority(store: ReplayStore) -> Call:
    stream = store.transitions(BATCH, sampler=Prioritized())
    return lambda: store.update_priorities(next(stream).keys, 0.5)


def annotating(store: ReplayStore) -> Call:
    stream, values = store.transitions(BATCH), np.ones(BATCH, np.float32)
    return lambda: store.annotate(next(stream).keys, value=values)


def turn(make: Callable[[ReplayStore], Call]) -> list[float]:
    """Each call follows a step, so that nothing that it worked out before still holds."""

    def after_step(held: Filled) -> Call:
        call = make(held.store)
        held.writer.step(*STEP)
        return lambda: (held.writer.step(*STEP), call())

    ratios = []
    for shape, (_, n, _) in SHAPES.items():
        calls = {size: after_step(filled(shape, size)) for size in (n, 10 * n)}
        small, large = timing.medians(calls, 5, 0.01).values()
        ratios.append(large / small)
    return ratios


def saved_and_loaded(store: ReplayStore) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store.save(path := Path(folder, "store.pkl"))
        ReplayStore.load(path)


def whole(use: Callable[[ReplayStore], Any] | None) -> list[float]:
    """Times `use` of a store, or else its filling."""

    def seconds(shape: str, n: int) -> float:
        if use is None:
            return timing.seconds(lambda: SHAPES[shape][0](n))
        return timing.seconds(functools.partial(use, filled(shape, n).store))

    ratios = []
    for shape, (_, _, n) in SHAPES.items():
        small, large = np.min([[seconds(shape, k * n) for k in (1, 10)] for _ in range(3)], axis=0)
        ratios.append(large / small)
    return ratios


def peak(shape: str, n: int) -> int:
    next(of_steps(1000).store.transitions(BATCH))  # What the first store of a process takes.
    return resident.peak_growth(lambda: next(filled(shape, n).store.transitions(BATCH)))


def memory() -> list[float]:
    return [
        resident.fresh(peak, shape, 50 * n) / resident.fresh(peak, shape, 5 * n)
        for shape, (_, _, n) in SHAPES.items()
    ]


def queues_batch(n_envs: int) -> float:
    """Returns the median time of a batch, from a queue that holds two slices of each writer."""
    store, steps, times = ReplayStore(), endless_steps(CARTPOLE, n_envs), []
    queue, writer = store.queue(BATCH, 20, max_steps=10**9), store.writer(n_envs)
    writer.reset(next(steps)["new_observation"])
    while len(times) < 300 and sum(times) < 1:
        for step in itertools.islice(steps, 20 * (store.n_steps < 2 * 20 * n_envs)):
            writer.step(**step)
        times.append(timing.seconds(queue.__next__))
    return np.median(times) * 1e6


def queues() -> tuple[float, float, float]:
    many, few = np.min([[queues_batch(n) for n in (4096, 64)] for _ in range(2)], axis=0)
    return many, few, many / few


def last_trajectory() -> tuple[float, float, float]:
    stores = {n: filled("Epochs", n).store for n in (100_000, 10)}
    calls = {n: lambda store=store: store.trajectories()[-1] for n, store in stores.items()}
    many, few = timing.medians(calls, 5, 0.01).values()
    return many, few, many / few


_TURNS = {
    "A step alone": lambda store: lambda: None,
    "And slices": lambda store: store.slices(BATCH, 4).__next__,
    "And transitions by priority": by_priority,
    "And `annotate`": annotating,
    "And `trajectories()[-1]`": lambda store: lambda: store.trajectories()[-1],
    "And `add`": lambda store: lambda: store.add(EPISODE),
}
_WHOLES = {
    "Filling": None,
    "A pass": lambda store: sum(1 for _ in store.transitions(256, sampler=Passes())),
    "Listing the trajectories": lambda store: list(store.trajectories()),
    "Pickling and back": lambda store: pickle.loads(pickle.dumps(store)),
    "Saving and loading": saved_and_loaded,
}
TABLES = [
    Table(
        ("Reads", "µs", "The plain case", "Ratio"),
        {
            "A queue's batch at 4,096 environments, over 64": queues,
            "`trajectories()[-1]` at 100,000 epochs, over 10": last_trajectory,
        },
    ),
    Table(
        ("Growth of one turn, for ten times the", *SHAPES),
        {name: functools.partial(turn, make) for name, make in _TURNS.items()},
    ),
    Table(
        ("Growth of the whole, for ten times the", *SHAPES),
        {name: functools.partial(whole, use) for name, use in _WHOLES.items()} | {"Memory": memory},
    ),
]
