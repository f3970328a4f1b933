"""TorchRL, with tensor storage, cached trajectory bounds, its C++ trees and one thread."""

import functools
import logging
import warnings
from typing import Any

import numpy as np
import torch
import workloads
from tensordict import TensorDict
from torchrl import data
from workloads import ATARI, CARTPOLE, MUJOCO, STACK, Arrays, table_of, transitions_of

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

NAME = "TorchRL"

torch.set_num_threads(1)
logging.getLogger("torchrl").setLevel(logging.WARNING)


def _tensors(table: Arrays) -> TensorDict:
    tensors = {name: torch.as_tensor(rows) for name, rows in table.items()}
    return TensorDict(tensors, batch_size=np.shape(table["rewards"])[:1])


def _arrays(batch: TensorDict, lead: tuple[int, ...] = (-1,)) -> Arrays:
    return {
        name: rows.numpy().reshape(*lead, *rows.shape[1:])
        for name, rows in batch.items()
        if isinstance(rows, torch.Tensor)
    }


def _filled(table: Arrays, size: int | None, sampler: Any = None) -> Any:
    return data.ReplayBuffer(
        storage=data.TensorStorage(_tensors(table)), sampler=sampler, batch_size=size
    )


def _sliced(table: Arrays, size: int, length: int) -> Case:
    table = table | {"episode": workloads.origin_of(table["observations"])[0].astype(np.int64)}
    sampler = data.SliceSampler(slice_len=length, traj_key="episode", cache_values=True)
    arrays = functools.partial(_arrays, lead=(size, length))
    return Case(_filled(table, size * length, sampler).sample, arrays, keeps_to_episodes=True)


def slices(table: Arrays) -> Draws:
    return functools.partial(_sliced, only(SLICE, table))


def transitions(table: Arrays) -> Draws:
    return lambda size: Case(_filled(only(TRANSITION, table), size).sample, _arrays)


def stacks(axis: int) -> Case:
    """It draws slices of five frames, of which the two stacks are views."""

    sliced = _sliced(table_of(ATARI, workloads.frames_of), ATARI.batch_size, STACK + 1)

    def arrays(batch: TensorDict) -> Arrays:
        rows = sliced.arrays(batch)
        return {name: column[:, -2] for name, column in rows.items()} | {
            "observations": np.moveaxis(rows["observations"][:, :-1], 1, axis),
            "next_observations": np.moveaxis(rows["observations"][:, 1:], 1, axis),
        }

    return sliced._replace(arrays=arrays)


def whole_episodes() -> Case:
    return Case(
        _filled(table_of(CARTPOLE, workloads.padded_of), CARTPOLE.batch_size).sample, _arrays
    )


def prioritized(table: Arrays) -> Draws:
    steps = len(table["rewards"])
    buffer = _filled(only(TRANSITION, table), None, data.PrioritizedSampler(steps, ALPHA, BETA))
    buffer.update_priority(torch.arange(steps), torch.ones(steps))

    def draws(size: int) -> Case:
        priorities = torch.as_tensor(new_priorities(size))

        def call() -> TensorDict:
            batch, info = buffer.sample(size, return_info=True)
            buffer.update_priority(info["index"], priorities)
            return batch

        return Case(call, _arrays)

    return draws


def _adding(parts: list[Arrays], method: str) -> Case:
    buffer = _filled(table_of(MUJOCO, transitions_of), BATCH)
    calls = for_each(parts, lambda part: functools.partial(getattr(buffer, method), _tensors(part)))
    return Case(in_turn(calls), _arrays, buffer.sample)


def add_step(n_envs: int | None) -> Case:
    return _adding(workloads.new_steps(n_envs), "extend" if n_envs else "add")


def add_episode() -> Case:
    return _adding([transitions_of(workloads.new_episode())], "extend")


def add_then_draw() -> Case:
    return one_then_other(add_step(None))


try:
    data.PrioritizedSampler(1, ALPHA, BETA)
except RuntimeError:
    warnings.warn(
        "TorchRL's C++ trees do not load, so its priorities are left out. Install the torch that "
        "the bench extra pins.",
        stacklevel=1,
    )
    del prioritized
