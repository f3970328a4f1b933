"""cpprb. It has no slices, so it is handed their indexes, which were drawn beforehand."""

import functools
from typing import Any

import cpprb
import numpy as np
import workloads
from workloads import ATARI, CARTPOLE, MUJOCO, Arrays, table_of, transitions_of

from sides import (
    ALPHA,
    BATCH,
    BETA,
    SLICE,
    TRANSITION,
    Case,
    Draws,
    for_each,
    in_turn,
    new_priorities,
    one_then_other,
    only,
)

NAME = "cpprb"


def _fields(table: Arrays, without: str = "") -> dict[str, Any]:
    return {
        name: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype}
        for name, rows in table.items()
        if name != without
    }


def _filled(table: Arrays, kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    buffer = kind(len(table["rewards"]), _fields(table), **options)
    buffer.add(**table)
    return buffer


def slices(table: Arrays) -> Draws:
    buffer = _filled(only(SLICE, table))

    def draws(size: int, length: int) -> Case:
        rng, shape = np.random.default_rng(0), (max(4_000_000 // (size * length), 2), size, 1)
        rows = rng.integers(len(table["rewards"]) - length, size=shape) + np.arange(length)
        return Case(in_turn(functools.partial(buffer._encode_sample, own) for own in rows))

    return draws


def transitions(table: Arrays) -> Draws:
    buffer = _filled(only(TRANSITION, table))
    return lambda size: Case(functools.partial(buffer.sample, size))


def stacks(axis: int) -> dict[str, Case]:
    """It stacks on the last axis. For the first, it gives the same arrays transposed."""
    buffer, options = None, {"next_of": "observations", "stack_compress": "observations"}
    for arrays in workloads.episodes(ATARI):
        rows = workloads.stacks_of(arrays, -1)
        fields = _fields(rows, without="next_observations")
        buffer = buffer or cpprb.ReplayBuffer(ATARI.steps + 1000, fields, **options)
        buffer.add(**rows)
        buffer.on_episode_end()

    def moved(batch: Arrays) -> Arrays:
        return {k: np.moveaxis(v, -1, axis) if v.ndim == 4 else v for k, v in batch.items()}

    return {"": Case(functools.partial(buffer.sample, ATARI.batch_size), moved)}


def whole_episodes() -> Case:
    buffer = _filled(table_of(CARTPOLE, workloads.padded_of))
    return Case(functools.partial(buffer.sample, CARTPOLE.batch_size))


def prioritized(table: Arrays) -> Draws:
    buffer = _filled(only(TRANSITION, table), cpprb.PrioritizedReplayBuffer, alpha=ALPHA)

    def draws(size: int) -> Case:
        priorities = new_priorities(size)

        def call() -> Arrays:
            batch = buffer.sample(size, BETA)
            buffer.update_priorities(batch["indexes"], priorities)
            return batch

        return Case(call)

    return draws


def _adding(parts: list[Arrays]) -> Case:
    buffer = _filled(table_of(MUJOCO, transitions_of))
    calls = for_each(parts, lambda part: functools.partial(buffer.add, **part))
    return Case(in_turn(calls), drawn=functools.partial(buffer.sample, BATCH))


def add_step(n_envs: int | None) -> Case:
    return _adding(workloads.new_steps(n_envs))


def add_episode() -> Case:
    return _adding([transitions_of(workloads.new_episode())])


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
