"""Flashbax: each operation is one jit, with the key split inside and the state donated."""

import functools
from collections.abc import Callable
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import workloads
from workloads import STACK, W1, W3, W4, Arrays, Workload, table_of, transitions_of

from sides import ALPHA, BATCH, BETA, PRIORITIES, Case, in_turn, one_then_other

NAME = "Flashbax"


class Buffer:
    def __init__(self, buffer: Any, rows: Arrays, lead: int) -> None:
        self.buffer, self.key = buffer, jax.random.PRNGKey(0)
        example = {name: array[(0,) * lead] for name, array in rows.items()}
        self._add = jax.jit(buffer.add, donate_argnums=0)
        self.state = self._add(buffer.init(example), rows)

    def add(self, rows: Arrays) -> None:
        self.state = self._add(self.state, rows)

    def drawing(self, finish: Callable[[Any], Any] = lambda s: s.experience) -> Callable[[], Any]:
        @jax.jit
        def sample(state: Any, key: jax.Array) -> Any:
            key, subkey = jax.random.split(key)
            return key, finish(self.buffer.sample(state, subkey))

        def draw() -> Any:
            self.key, batch = sample(self.state, self.key)
            self.key.block_until_ready()  # One computation makes all of its outputs.
            return batch

        return draw


def sequences(table: Arrays, size: int, length: int) -> Buffer:
    steps = len(table["rewards"])
    buffer = flashbax.make_trajectory_buffer(1, size, length, 1, length, max_length_time_axis=steps)
    return Buffer(buffer, {name: rows[None] for name, rows in table.items()}, lead=2)


def items(table: Arrays, size: int, make: Any = flashbax.make_item_buffer, **more: Any) -> Buffer:
    return Buffer(make(len(table["rewards"]), 1, size, add_batches=True, **more), table, lead=1)


def slices(workload: Workload) -> Case:
    table = table_of(workload, workloads.steps_of)
    return Case(sequences(table, workload.batch_size, workload.slice_length).drawing())


def transitions() -> Case:
    return Case(items(table_of(W1, transitions_of), BATCH).drawing())


def stacks(axis: int) -> Case:
    def finish(sample: Any) -> Any:
        rows = sample.experience
        frames = rows["observations"]
        return {name: column[:, -2] for name, column in rows.items()} | {
            "observations": jnp.moveaxis(frames[:, :-1], 1, axis),
            "next_observations": jnp.moveaxis(frames[:, 1:], 1, axis),
        }

    return Case(
        sequences(table_of(W3, workloads.frames_of), W3.batch_size, STACK + 1).drawing(finish)
    )


def whole_episodes() -> Case:
    return Case(items(table_of(W4, workloads.padded_of), W4.batch_size).drawing())


def prioritized() -> Case:
    make = flashbax.make_prioritised_item_buffer
    held = items(table_of(W1, transitions_of), BATCH, make, priority_exponent=ALPHA)
    update, priorities = (
        jax.jit(held.buffer.set_priorities, donate_argnums=0),
        jnp.array(PRIORITIES),
    )

    def finish(sample: Any) -> Any:
        weights = sample.probabilities**-BETA
        return sample.experience | {"indices": sample.indices, "weights": weights / weights.max()}

    draw = held.drawing(finish)

    def call() -> Any:  # As two jits, these are faster than as one.
        batch = draw()
        held.state = update(held.state, batch["indices"], priorities)
        return batch

    return Case(call)


def _adding(parts: list[Arrays]) -> Case:
    held = items(table_of(W1, transitions_of), BATCH)
    return Case(in_turn(functools.partial(held.add, part) for part in parts), drawn=held.drawing())


def add_step(n_envs: int | None) -> Case:
    return _adding(workloads.new_steps(n_envs or 1))


def add_episode() -> Case:
    return _adding([transitions_of(workloads.new_episode())])


def add_then_draw() -> Case:
    return one_then_other(add_step(None))
