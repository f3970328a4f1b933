"""Stable-Baselines3. It has transitions only, and `dist_inputs` ride along with the actions."""

import functools
from typing import Any

import numpy as np
import workloads
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer
from workloads import ATARI, MUJOCO, Arrays, table_of, transitions_of

from sides import BATCH, TRANSITION, Case, Draws, for_each, in_turn, one_then_other

NAME = "SB3"


def _actions(rows: Arrays) -> np.ndarray:
    if "dist_inputs" not in rows:
        return np.asarray(rows["actions"].reshape(len(rows["actions"]), -1), np.float32)
    return np.concatenate([rows["actions"], rows["dist_inputs"]], axis=-1)


def _filled(table: Arrays, n_envs: int = 1) -> ReplayBuffer:
    observations, actions = table["observations"], _actions(table)
    spaces = (Box(0, 255, rows.shape[1:], rows.dtype) for rows in (observations, actions))
    buffer = ReplayBuffer(len(actions), *spaces, "cpu", n_envs, handle_timeout_termination=False)
    given = {"actions": actions, "dones": np.float32(table["terminated"])}
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        rows = (table | given)[name][: buffer.buffer_size * n_envs]
        setattr(buffer, name, rows.reshape(getattr(buffer, name).shape))
    buffer.full = True
    return buffer


def _arrays(batch: Any) -> Arrays:
    arrays = {name: getattr(batch, name).numpy() for name in TRANSITION[:-1]}
    return arrays | {"terminated": batch.dones.numpy()}


def transitions(table: Arrays) -> Draws:
    buffer = _filled(table)
    return lambda size: Case(functools.partial(buffer.sample, size), _arrays)


def stacks(axis: int) -> Case:
    """It stores every stack twice, so it is given a quarter of the steps."""
    table = table_of(ATARI._replace(steps=ATARI.steps // 4), lambda e: workloads.stacks_of(e, axis))
    return Case(functools.partial(_filled(table).sample, ATARI.batch_size), _arrays)


def add_step(n_envs: int | None) -> Case:
    buffer, infos = _filled(table_of(MUJOCO, transitions_of), n_envs or 1), [{}] * (n_envs or 1)

    def adding(step: Arrays) -> Any:
        before, after, actions = step["observations"], step["next_observations"], _actions(step)
        rewards, done = step["rewards"], step["terminated"]
        return lambda: buffer.add(before, after, actions, rewards, done, infos)

    calls = for_each(workloads.new_steps(n_envs or 1), adding)
    return Case(in_turn(calls), _arrays, functools.partial(buffer.sample, BATCH))


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
