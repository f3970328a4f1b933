"""rltask, through its public API. Its draws take a store from `filled` in place of a table."""

import functools
from typing import Any

import numpy as np
from workloads import (
    ATARI,
    CARTPOLE,
    MUJOCO,
    STACK,
    Arrays,
    Workload,
    empty_task,
    episodes,
    fill,
    new_episode,
    new_steps,
)

import rltask
from rltask.samplers import Passes, Prioritized
from sides import ALPHA, BATCH, BETA, Case, Draws, for_each, in_turn, new_priorities, one_then_other

NAME = "rltask"


def _case(call: Any, drawn: Any = None) -> Case:
    return Case(call, lambda batch: batch._asdict(), drawn, keeps_to_episodes=True)


def task_of(workload: Workload) -> rltask.RLTask:
    task = empty_task()
    fill(task, workload)
    return task


def filled(table: Arrays, writers: int = 1) -> tuple[rltask.ReplayStore, rltask.Writer | None]:
    """Returns a store of the table's steps, and the writer that keeps its last episodes open.

    One writer adds whole episodes. Several take a step each in turn, through equal parts of it.
    """
    store = rltask.ReplayStore(seed=0)
    if writers == 1:
        ends = np.flatnonzero(table["terminated"]) + 1
        for start, end in zip([0, *ends], ends, strict=False):
            rows = {name: column[start:end] for name, column in table.items()}
            seen = np.concatenate([rows["observations"], rows["next_observations"][-1:]])
            parts = seen, rows["actions"], rows["rewards"]
            store.add(rltask.Trajectory.from_arrays(*parts, terminated=True))
        return store, None
    writer, length = store.writer(writers), len(table["rewards"]) // writers
    ended = np.ones(writers, bool)
    for t in range(length):
        if ended.any():
            writer.reset(table["observations"][t::length].copy(), mask=ended)
        names = "actions", "rewards", "next_observations", "terminated"
        *step, ended = (table[name][t::length].copy() for name in names)
        writer.step(*step, terminated=ended)
    # A writer's returns are worked out once, when first drawn. The peers are given theirs.
    for _ in store.slices(256, 256, fields=["returns"], sampler=Passes(shuffle=False)):
        pass
    return store, writer


def slices(store: rltask.ReplayStore) -> Draws:
    return lambda size, length: _case(store.slices(size, length).__next__)


def transitions(store: rltask.ReplayStore) -> Draws:
    return lambda size: _case(store.transitions(size).__next__)


def stacks(axis: int) -> Case:
    stack = rltask.Stack(STACK, axis=min(axis, 0))
    return _case(task_of(ATARI).store.transitions(ATARI.batch_size, stack=stack).__next__)


def whole_episodes() -> Case:
    return _case(
        task_of(CARTPOLE)
        .trajectory_batch_stream(CARTPOLE.batch_size, pad_to="power_of_two")
        .__next__
    )


def prioritized(store: rltask.ReplayStore) -> Draws:
    def draws(size: int) -> Case:
        batches = store.transitions(size, sampler=Prioritized(ALPHA, BETA))
        priorities = new_priorities(size)

        def call() -> Any:
            batch = next(batches)
            store.update_priorities(batch.keys, priorities)
            return batch

        return _case(call)

    return draws


def _capped_store() -> rltask.ReplayStore:
    return rltask.ReplayStore(max_replay_steps=MUJOCO.steps, seed=0)


def add_step(n_envs: int | None) -> Case:
    store, steps = _capped_store(), new_steps(n_envs)
    writer = store.writer(n_envs)

    def writing(step: Arrays) -> Any:
        action, reward, after = step["actions"], step["rewards"], step["next_observations"]
        done, inputs = step["terminated"], step["dist_inputs"]
        return lambda: writer.step(action, reward, after, terminated=done, dist_inputs=inputs)

    calls = for_each(steps, writing)
    begin, last = functools.partial(writer.reset, steps[0]["observations"]), calls.pop()
    call = in_turn([*calls, lambda: (last(), begin())])
    begin()
    for _ in range(MUJOCO.steps // (n_envs or 1)):
        call()
    return _case(call, store.transitions(BATCH).__next__)


def add_episode() -> dict[str, Case]:
    store, arrays = _capped_store(), new_episode()
    for held in episodes(MUJOCO):
        store.add(rltask.Trajectory.from_arrays(**held, terminated=True))
    make = functools.partial(rltask.Trajectory.from_arrays, **arrays, terminated=True)
    drawn = store.transitions(BATCH).__next__
    return {
        "": _case(functools.partial(store.add, make()), drawn),
        "with from_arrays": _case(lambda: store.add(make()), drawn),
    }


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
