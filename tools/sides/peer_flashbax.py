"""Flashbax: each operation is one jit, with the key split inside and the state donated."""

import functools
from collections.abc import Callable
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import workloads
from workloads import ATARI, CARTPOLE, MUJOCO, STACK, Arrays, table_of, transitions_of

from sides import (
    ALPHA,
    BATCH,
    BETA,
    SLICE,
    TRANSITION,
    Case,
    Draws,
    in_turn,
    new_priorities,
    one_then_other,
    only,
)

NAME = "Flashbax"

jax.config.update("jax_cpu_enable_async_dispatch", False)


class Buffer:
    """A full buffer. It takes the table's memory as its own if that is aligned, as JAX does."""

    def __init__(self, buffer: Any, table: Arrays, lead: tuple[int, ...]) -> None:
        self.buffer, self.key = buffer, jax.random.PRNGKey(0)
        self._add = jax.jit(buffer.add, donate_argnums=0)
        blanks = np.zeros((*lead, len(table["rewards"])), np.uint8)
        state = self._add(buffer.init(np.uint8(0)), blanks)
        rows = {name: jax.device_put(column[None]) for name, column in table.items()}
        self.state = state.replace(experience=rows)

    def add(self, rows: Arrays) -> None:
        self.state = self._add(self.state, rows)

    def drawing(self, finish: Callable[[Any], Any] = lambda s: s.experience) -> Callable[[], Any]:
        buffer = self.buffer

        @jax.jit
        def sample(state: Any, key: jax.Array) -> Any:
            key, subkey = jax.random.split(key)
            return key, finish(buffer.sample(state, subkey))

        def draw() -> Any:
            self.key, batch = sample(self.state, self.key)
            self.key.block_until_ready()  # One computation makes all of its outputs.
            return batch

        return draw


def sequences(table: Arrays, size: int, length: int) -> Buffer:
    steps = len(table["rewards"])
    buffer = flashbax.make_trajectory_buffer(1, size, length, 1, length, max_length_time_axis=steps)
    return Buffer(buffer, table, lead=(1,))


def items(table: Arrays, size: int, make: Any = flashbax.make_item_buffer, **more: Any) -> Buffer:
    return Buffer(make(len(table["rewards"]), 1, size, add_batches=True, **more), table, lead=())


def slices(table: Arrays) -> Draws:
    return lambda size, length: Case(sequences(only(SLICE, table), size, length).drawing())


def transitions(table: Arrays) -> Draws:
    return lambda size: Case(items(only(TRANSITION, table), size).drawing())


def stacks(axis: int) -> Case:
    def finish(sample: Any) -> Any:
        rows = sample.experience
        frames = rows["observations"]
        return {name: column[:, -2] for name, column in rows.items()} | {
            "observations": jnp.moveaxis(frames[:, :-1], 1, axis),
            "next_observations": jnp.moveaxis(frames[:, 1:], 1, axis),
        }

    return Case(
        sequences(table_of(ATARI, workloads.frames_of), ATARI.batch_size, STACK + 1).drawing(finish)
    )


def whole_episodes() -> Case:
    return Case(items(table_of(CARTPOLE, workloads.padded_of), CARTPOLE.batch_size).drawing())


def prioritized(table: Arrays) -> Draws:
    make = functools.partial(flashbax.make_prioritised_item_buffer, priority_exponent=ALPHA)
    held = items(only(TRANSITION, table), 1, make)

    def finish(sample: Any) -> Any:
        weights = sample.probabilities**-BETA
        return sample.experience | {"indices": sample.indices, "weights": weights / weights.max()}

    def draws(size: int) -> Case:
        held.buffer = buffer = make(len(table["rewards"]), 1, size, add_batches=True)
        draw, priorities = held.drawing(finish), jnp.array(new_priorities(size))

        rest = held.state.replace(experience=None, sum_tree_state=None)

        @functools.partial(jax.jit, donate_argnums=0)
        def update(tree: Any, indices: jax.Array) -> Any:  # The table's memory cannot be donated.
            state = rest.replace(sum_tree_state=tree)
            return buffer.set_priorities(state, indices, priorities).sum_tree_state

        def call() -> Any:  # As two jits, these are faster than as one.
            batch = draw()
            tree = update(held.state.sum_tree_state, batch["indices"])
            held.state = held.state.replace(sum_tree_state=tree)
            return batch

        return Case(call)

    return draws


def _adding(parts: list[Arrays]) -> Case:
    held = items(table_of(MUJOCO, transitions_of), BATCH)
    held.state = jax.tree.map(jnp.copy, held.state)
    return Case(in_turn(functools.partial(held.add, part) for part in parts), drawn=held.drawing())


def add_step(n_envs: int | None) -> Case:
    return _adding(workloads.new_steps(n_envs or 1))


def add_episode() -> Case:
    return _adding([transitions_of(workloads.new_episode())])


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
