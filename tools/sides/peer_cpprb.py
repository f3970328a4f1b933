"""cpprb. It has no slices, so it is handed their indexes, which were drawn beforehand."""

import functools
from typing import Any

import cpprb
import numpy as np
import workloads
from workloads import W1, W3, W4, Arrays, Workload, table_of, transitions_of

from sides import ALPHA, BATCH, BETA, PRIORITIES, Case, for_each, in_turn, one_then_other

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


def slices(workload: Workload) -> Case:
    buffer = _filled(table_of(workload, workloads.steps_of))
    size, length = workload.batch_size, workload.slice_length
    starts = np.random.default_rng(0).integers(workload.steps - length, size=(500, size, 1))
    draws = [functools.partial(buffer._encode_sample, s + np.arange(length)) for s in starts]
    return Case(in_turn(draws))


def transitions() -> Case:
    return Case(functools.partial(_filled(table_of(W1, transitions_of)).sample, BATCH))


def stacks(axis: int) -> dict[str, Case]:
    """It stacks on the last axis. For the first, it gives the same arrays transposed."""
    buffer, options = None, {"next_of": "observations", "stack_compress": "observations"}
    for arrays in workloads.episodes(W3):
        rows = workloads.stacks_of(arrays, -1)
        fields = _fields(rows, without="next_observations")
        buffer = buffer or cpprb.ReplayBuffer(W3.steps + 1000, fields, **options)
        buffer.add(**rows)
        buffer.on_episode_end()

    def moved(batch: Arrays) -> Arrays:
        return {k: np.moveaxis(v, -1, axis) if v.ndim == 4 else v for k, v in batch.items()}

    return {"": Case(functools.partial(buffer.sample, W3.batch_size), moved)}


def whole_episodes() -> Case:
    buffer = _filled(table_of(W4, workloads.padded_of))
    return Case(functools.partial(buffer.sample, W4.batch_size))


def prioritized() -> Case:
    buffer = _filled(table_of(W1, transitions_of), cpprb.PrioritizedReplayBuffer, alpha=ALPHA)

    def call() -> Arrays:
        batch = buffer.sample(BATCH, BETA)
        buffer.update_priorities(batch["indexes"], PRIORITIES)
        return batch

    return Case(call)


def _adding(parts: list[Arrays]) -> Case:
    buffer = _filled(table_of(W1, transitions_of))
    calls = for_each(parts, lambda part: functools.partial(buffer.add, **part))
    return Case(in_turn(calls), drawn=functools.partial(buffer.sample, BATCH))


def add_step(n_envs: int | None) -> Case:
    return _adding(workloads.new_steps(n_envs))


def add_episode() -> Case:
    return _adding([transitions_of(workloads.new_episode())])


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
