"""The stores that the benchmarks draw from. Every value spells out where it came from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import rltask


class Workload(NamedTuple):
    name: str
    steps: int
    episode_lengths: tuple[int, int]
    observation_size: int
    action_size: int | None  # None is one int32.
    dist_inputs_size: int | None
    batch_size: int
    slice_length: int | None  # None is whole episodes, padded to a power of two.


W1 = Workload("W1", 1_000_000, (50, 1000), 17, 6, 12, 256, 32)
W4 = Workload("W4", 1_000_000, (10, 500), 4, None, None, 64, None)


def episodes(workload: Workload) -> Iterator[dict[str, np.ndarray]]:
    """Yields episodes whose observations begin with (episode + 1, t), and whose reward is t."""
    rng = np.random.default_rng(0)
    low, high = workload.episode_lengths
    total = episode = 0
    while total < workload.steps:
        n = int(rng.integers(low, high + 1))
        total, episode = total + n, episode + 1
        observations = rng.random((n + 1, workload.observation_size), np.float32)
        observations[:, 0], observations[:, 1] = episode, np.arange(n + 1)
        arrays = {"observations": observations, "rewards": np.arange(n, dtype=np.float32)}
        if workload.action_size:
            arrays["actions"] = rng.random((n, workload.action_size), np.float32)
        else:
            arrays["actions"] = rng.integers(2, size=n, dtype=np.int32)
        if workload.dist_inputs_size:
            arrays["dist_inputs"] = rng.random((n, workload.dist_inputs_size), np.float32)
        yield arrays


def empty_task(n_replay_epochs: int | None = None) -> rltask.RLTask:
    return rltask.RLTask("CartPole-v1", [], n_replay_epochs=n_replay_epochs, seed=0)


def fill(task: rltask.RLTask, workload: Workload, n_epochs: int = 50, first_epoch: int = 0) -> int:
    """Adds the workload one episode at a time, and returns its raw bytes."""
    steps = raw = 0
    for arrays in episodes(workload):
        trajectory = rltask.Trajectory.from_arrays(**arrays, terminated=True)
        task.store.add(trajectory, first_epoch + steps * n_epochs // workload.steps)
        n = len(arrays["rewards"])
        steps += n
        raw += sum(array[:n].nbytes for array in arrays.values()) + arrays["rewards"].nbytes
    return raw
