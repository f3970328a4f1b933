"""Each store that is timed, in its best configuration.

A side is a module with some of these functions, each of which fills a store and returns a Case:

    slices(workload)    transitions()    stacks(axis)    whole_episodes()    prioritized()
    add_step(n_envs)    add_episode()    add_then_draw()

A function may return several, by the name of their configuration. Adds go to a store that is full.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

BATCH = 256
ALPHA, BETA = 0.6, 0.4
PRIORITIES = np.random.default_rng(0).uniform(0.1, 1, BATCH).astype(np.float32)


class Case(NamedTuple):
    call: Callable[[], Any]  # What is timed.
    arrays: Callable[[Any], Mapping[str, Any]] = dict  # Makes of its batch what JAX takes.
    drawn: Callable[[], Any] | None = None  # For an add: draws a batch, to check it by.
    keeps_to_episodes: bool = False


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
