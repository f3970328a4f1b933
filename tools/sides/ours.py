"""rltask, through its public API."""

import functools
from typing import Any

from workloads import (
    STACK,
    W1,
    W3,
    W4,
    Arrays,
    Workload,
    empty_task,
    episodes,
    fill,
    new_episode,
    new_steps,
)

import rltask
from rltask.samplers import Prioritized
from sides import ALPHA, BATCH, BETA, PRIORITIES, Case, for_each, in_turn, one_then_other

NAME = "rltask"


def _case(call: Any, drawn: Any = None) -> Case:
    return Case(call, lambda batch: batch._asdict(), drawn, keeps_to_episodes=True)


def task_of(workload: Workload) -> rltask.RLTask:
    task = empty_task()
    fill(task, workload)
    return task


def slices(workload: Workload) -> dict[str, Case]:
    task, size, length = task_of(workload), workload.batch_size, workload.slice_length
    return {
        "": _case(task.store.slices(size, length).__next__),
        "trajectory_batch_stream": _case(task.trajectory_batch_stream(size, None, length).__next__),
    }


def transitions() -> Case:
    return _case(task_of(W1).store.transitions(BATCH).__next__)


def stacks(axis: int) -> Case:
    stack = rltask.Stack(STACK, axis=min(axis, 0))
    return _case(task_of(W3).store.transitions(W3.batch_size, stack=stack).__next__)


def whole_episodes() -> Case:
    return _case(task_of(W4).trajectory_batch_stream(W4.batch_size, pad_to="power_of_two").__next__)


def prioritized() -> Case:
    store = task_of(W1).store
    batches = store.transitions(BATCH, sampler=Prioritized(ALPHA, BETA))

    def call() -> Any:
        batch = next(batches)
        store.update_priorities(batch.keys, PRIORITIES)
        return batch

    return _case(call)


def _capped_store() -> rltask.ReplayStore:
    return rltask.ReplayStore(max_replay_steps=W1.steps, seed=0)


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
    for _ in range(W1.steps // (n_envs or 1)):
        call()
    return _case(call, store.transitions(BATCH).__next__)


def add_episode() -> dict[str, Case]:
    store, arrays = _capped_store(), new_episode()
    for held in episodes(W1):
        store.add(rltask.Trajectory.from_arrays(**held, terminated=True))
    make = functools.partial(rltask.Trajectory.from_arrays, **arrays, terminated=True)
    drawn = store.transitions(BATCH).__next__
    return {
        "": _case(functools.partial(store.add, make()), drawn),
        "with from_arrays": _case(lambda: store.add(make()), drawn),
    }


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
