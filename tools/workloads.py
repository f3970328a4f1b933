"""The stores that the benchmarks draw from. Every value spells out where it came from."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import rltask
from rltask.returns import discounted_returns

Arrays = dict[str, np.ndarray]
FRAME = (84, 84)
STACK = 4
PERIOD = 10


class Workload(NamedTuple):
    name: str
    steps: int
    episode_lengths: tuple[int, int]
    observation_size: int | None  # None is a frame.
    action_size: int | None  # None is one int32.
    dist_inputs_size: int | None
    batch_size: int
    slice_length: int | None  # None is whole episodes, padded to a power of two.
    frame: tuple[int, int] = FRAME


MUJOCO = Workload("MuJoCo", 1_000_000, (50, 1000), 17, 6, 12, 256, 32)
ATARI = Workload("Atari", 100_000, (50, 1000), None, None, None, 32, 32)
CARTPOLE = Workload("CartPole", 1_000_000, (10, 500), 4, None, None, 64, None)


def episodes(workload: Workload) -> Iterator[Arrays]:
    """Yields episodes whose observations begin with (episode + 1, t), and whose reward is t."""
    rng = np.random.default_rng(0)
    low, high = workload.episode_lengths
    total = episode = 0
    while total < workload.steps:
        n = int(rng.integers(low, high + 1))
        total, episode = total + n, episode + 1
        if workload.observation_size:
            observations = numbers = rng.random((n + 1, workload.observation_size), np.float32)
        else:
            observations = rng.integers(256, size=(n + 1, *workload.frame), dtype=np.uint8)
            numbers = observations[:, 0].view(np.float32)
        numbers[:, 0], numbers[:, 1] = episode, np.arange(n + 1)
        arrays = {"observations": observations, "rewards": np.arange(n, dtype=np.float32)}
        if workload.action_size:
            arrays["actions"] = rng.random((n, workload.action_size), np.float32)
        else:
            arrays["actions"] = rng.integers(2, size=n, dtype=np.int32)
        if workload.dist_inputs_size:
            arrays["dist_inputs"] = rng.random((n, workload.dist_inputs_size), np.float32)
        yield arrays


def origin_of(observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the episode and the step that each observation spells out."""
    if observations.dtype == np.uint8:
        observations = np.ascontiguousarray(observations[..., 0, :]).view(np.float32)
    return observations[..., 0], observations[..., 1]


@functools.cache
def _returns(n: int) -> np.ndarray:
    return discounted_returns(np.arange(n, dtype=np.float32), 0.99)


def steps_of(arrays: Arrays) -> Arrays:
    """Returns an episode with one row of each field for each step, as slices have them."""
    returns = _returns(len(arrays["rewards"]))
    return arrays | {"observations": arrays["observations"][:-1], "returns": returns}


def transitions_of(arrays: Arrays) -> Arrays:
    observations, n = arrays["observations"], len(arrays["rewards"])
    ends = {"next_observations": observations[1:], "terminated": np.arange(n) == n - 1}
    return arrays | {"observations": observations[:-1], **ends}


def rows_of(arrays: Arrays) -> Arrays:
    """Returns an episode with the fields of both its slices and its transitions."""
    return steps_of(arrays) | transitions_of(arrays)


def frames_of(arrays: Arrays) -> Arrays:
    """Returns an episode's transitions with each frame once, for a peer that stacks by slicing."""
    return {k: v for k, v in transitions_of(arrays).items() if k != "next_observations"}


def padded_of(arrays: Arrays, width: int = 512) -> Arrays:
    """Returns an episode as one row, padded and with a mask."""
    steps = steps_of(arrays) | {"mask": np.ones_like(arrays["rewards"])}
    return {
        name: np.pad(rows, [(0, width - len(rows))] + [(0, 0)] * (rows.ndim - 1))[None]
        for name, rows in steps.items()
    }


def stacks_of(arrays: Arrays, axis: int) -> Arrays:
    """Returns an episode's transitions with stacks, which are views, on axis 1 or -1."""
    frames = arrays["observations"]
    frames = np.concatenate([frames[:1]] * (STACK - 1) + [frames])
    stacks = np.lib.stride_tricks.sliding_window_view(frames, STACK, axis=0)
    return transitions_of(arrays | {"observations": np.moveaxis(stacks, -1, axis)})


def table_of(workload: Workload, form: Callable[[Arrays], Arrays]) -> Arrays:
    """Returns all episodes in one form, end to end."""
    parts = [form(arrays) for arrays in episodes(workload)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Returns an empty array that begins on a cache line, which JAX takes without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def grid_table(row_bytes: int, steps: int) -> Arrays:
    """Returns episodes of 50 to 1,000 steps, end to end, with every field that a side stores.

    A row is an observation, an action of a quarter of it or at most 96 bytes, and a reward.
    """
    rng, words = np.random.default_rng(0), row_bytes // 4 - 1
    action = min(max(words // 4, 1), 24)
    widths = {
        "observations": words - action,
        "next_observations": words - action,
        "actions": action,
    }
    table = {name: aligned((steps, width)) for name, width in widths.items()}
    table |= {name: aligned((steps,)) for name in ("rewards", "returns")}
    table["terminated"] = aligned((steps,), bool)
    noise = rng.random((2001, words), np.float32)
    start = episode = 0
    while start < steps:
        n = int(rng.integers(50, 1001))
        n, episode = n if start + n + 50 <= steps else steps - start, episode + 1
        seen, acted = np.split(noise[rng.integers(950) :][: n + 1].copy(), [words - action], 1)
        seen[:, 0], seen[:, 1] = episode, np.arange(n + 1)
        arrays = {"observations": seen, "actions": acted[:n], "rewards": seen[:n, 1]}
        for name, rows in rows_of(arrays).items():
            table[name][start : start + n] = rows
        start += n
    return table


def new_steps(n_envs: int | None) -> list[Arrays]:
    """Returns the steps of a 500-step episode, each with a first axis if `n_envs` is given.

    They count up to PERIOD and begin again, so that the few arrays stay in the cache, as those
    that an environment has just made do.
    """
    rows, lead = transitions_of(new_episode()), () if n_envs is None else (n_envs,)
    rows["next_observations"] = np.roll(rows["observations"][:PERIOD], -1, axis=0)

    def shaped(value: np.ndarray) -> np.ndarray:
        return np.broadcast_to(value, lead + value.shape).copy()[()]

    steps = [{name: shaped(column[t]) for name, column in rows.items()} for t in range(PERIOD)]
    steps *= len(rows["rewards"]) // PERIOD
    return [*steps[:-1], steps[-1] | {"terminated": shaped(np.True_)}]


def new_episode() -> Arrays:
    """Returns an episode of MuJoCo's sizes that is told from those held by its number, -1."""
    arrays = next(episodes(MUJOCO._replace(episode_lengths=(500, 500))))
    arrays["observations"][:, 0] = -1
    return arrays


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
