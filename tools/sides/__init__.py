"""Each store that is timed, in its best configuration.

A side is a module with some of these functions, each of which fills a store:

    slices(table)    transitions(table)    prioritized(table)
    stacks(axis)    whole_episodes()    add_step(n_envs)    add_episode()    add_then_draw()

Those of the first line return a Draws. Where it can, a peer draws from the table's own memory.
The rest return a Case, or several by the name of their configuration. Adds go to a full store.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

BATCH = 256
ALPHA, BETA = 0.6, 0.4
SLICE = ("observations", "actions", "rewards", "returns")
TRANSITION = ("observations", "actions", "rewards", "next_observations", "terminated")


class Case(NamedTuple):
    call: Callable[[], Any]  # What is timed.
    arrays: Callable[[Any], Mapping[str, Any]] = dict  # Makes of its batch what JAX takes.
    drawn: Callable[[], Any] | None = None  # For an add: draws a batch, to check it by.
    keeps_to_episodes: bool = False


# Takes a batch's size, and for slices their length.
Draws = Callable[..., Case]


def only(names: Iterable[str], table: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: table[name] for name in names}


def new_priorities(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.1, 1, size).astype(np.float32)


def in_turn(calls: Iterable[Callable[[], Any]]) -> Callable[[], Any]:
    return functools.partial(next, map(operator.call, itertools.cycle(list(calls))))


def for_each(parts: list[Any], make: Callable[[Any], Callable[[], Any]]) -> list[Callable[[], Any]]:
    """Makes one call for each part, and uses it again where the part comes again."""
    made = {id(part): make(part) for part in parts}
    return [made[id(part)] for part in parts]


def one_then_other(add: Case) -> Case:
    first, second = add.call, add.drawn
    assert second is not None

    def call() -> Any:
        first()
        return second()

    return add._replace(call=call)
