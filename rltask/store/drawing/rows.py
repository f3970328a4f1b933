"""The general gather: any rows, by number. Use all of it within one `store.entered()`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes.trajectory import TERMINATED
from rltask.kernel import layout
from rltask.store import reading
from rltask.store.drawing.plan import Member, Plan, Recipe
from rltask.store.store import Store
from rltask.values.fields import Array


class Located(NamedTuple):
    """The trajectory of each of some steps. Each member is int64[n], and all but two are rows."""

    entry: Array  # Its index in the table, or -1 if no step is held there.
    first: Array  # Of its first step that is held.
    final: Array  # Of its last observation.
    origin: Array  # Of its episode's first observation, which may have left.
    floor: Array  # Of the earliest frame that a stack may read.
    ending: Array  # OPEN, TERMINATED or TRUNCATED.


def locate(store: Store, rows: Array) -> Located:
    at = store.storage.locate(rows)
    own = store.storage.table.array[at].T
    first, ending = own[layout.ROW], own[layout.FLAGS] & layout.ENDING
    final, origin = first + own[layout.STEPS], first - own[layout.START]
    return Located(at, first, final, origin, own[layout.FLOOR], ending)


def gather_rows(
    store: Store, recipe: Recipe, rows: Array, is_read: Array, located: Located
) -> Sequence[Any]:
    """Returns the recipe's members at rows of the located trajectories, or zeros if not read."""
    storage, left = store.storage, located.final - rows
    positions = np.zeros((max(len(rows), 1), layout.POSITION_SIZE), np.int64)  # It needs one.
    for column, values in (
        (layout.POSITION_ROW, rows),
        (layout.POSITION_COUNT, 1),
        (layout.POSITION_STEPS, left > 0),
        (layout.POSITION_NUMBER, rows - located.origin),
        (layout.POSITION_LEFT, left),
        (layout.POSITION_ENTRY, located.entry),
    ):
        positions[: len(rows), column] = values * is_read
    if storage.has_lazy_returns and recipe.has_returns:
        reading.refresh_returns(store.kernel, storage, positions)
    plan = _plan(store.kernel, storage.columns.schema, tuple(recipe.members.items()), *recipe[1:])
    return plan.gather(storage.columns, positions, storage.gamma)


class Windows:
    """Some of the n-step windows that a source has placed, before their batch is gathered.

    Attributes:
        at: int64[m]: which of the positions they are. Padding is left out.
    """

    def __init__(self, store: Store, positions: Array, at: Array) -> None:
        own = positions.take(at, 0)
        if np.count_nonzero(steps := own[:, layout.POSITION_STEPS]) < len(at):
            at, own = at[steps > 0], own[steps > 0]
        self._store, self._positions, self._own, self.at = store, positions, own, at
        self.steps, self.numbers = own[:, layout.POSITION_STEPS], own[:, layout.POSITION_NUMBER]
        self.left = own[:, layout.POSITION_LEFT]  # From each one's first step to the end.

    def before(self) -> Array:
        """Returns how many steps each one's trajectory holds before it."""
        firsts = self._store.storage.table.array[self._own[:, layout.POSITION_ENTRY], layout.ROW]
        return np.asarray(self._own[:, layout.POSITION_ROW] - firsts)

    def gather(
        self, members: Mapping[str, Member], paths: tuple[str, ...], offsets: Array | None
    ) -> Sequence[Any]:
        """Returns members of the single steps at offsets from their first. [..., m] -> [flat].

        With no offsets, the windows must be of one step.
        """
        storage, own = self._store.storage, self._own
        if offsets is not None:
            own = np.concatenate([own] * (offsets.size // len(own)))
            own[:, layout.POSITION_ROW] += offsets.ravel()
            own[:, layout.POSITION_COUNT] = own[:, layout.POSITION_STEPS] = 1
        asked = tuple(members.items()), (len(own),), None, None, paths
        plan = _plan(self._store.kernel, storage.columns.schema, *asked)
        return plan.gather(storage.columns, own, storage.gamma)

    def end(self, steps: Array | int, is_terminal: Array) -> None:
        """Leaves each so many steps, and says anew whether they reach a terminal state."""
        own = self._own
        own[:, layout.POSITION_COUNT] = own[:, layout.POSITION_STEPS] = steps
        own[:, layout.POSITION_ENDING] = is_terminal * TERMINATED
        own[:, layout.POSITION_LEFT] = np.where(is_terminal, steps, self.left)
        self._positions[self.at] = own


@functools.lru_cache(maxsize=64)
def _plan(kernel: Any, schema: Any, members: tuple[Any, ...], *rest: Any) -> Plan:
    return Plan(kernel, schema, Recipe(dict(members), *rest), None)
