"""The general gather: any rows, by number. Use all of it within one `store.entered()`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes.trajectory import TERMINATED
from rltask.kernel import layout
from rltask.store import reading
from rltask.store.drawing.plan import Plan, Recipe, plan_of
from rltask.store.store import Store
from rltask.values.fields import Array

_CACHED_PLANS = 16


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
    plan = plan_of(store.kernel, storage.columns.schema, recipe, None)
    return plan.gather(storage.columns, positions, storage.gamma)


class StepReader:
    """Gathers single steps by row number, again and again. Every row must hold a step."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self._store, self._recipe = store, recipe
        self._ready: dict[int, tuple[Plan, Array, Array]] = {}  # By the number of rows.

    def gather(self, rows: Array) -> Sequence[Any]:
        storage, n = self._store.storage, len(rows)
        if (ready := self._ready.get(n)) is None or ready[0].schema is not storage.columns.schema:
            if len(self._ready) == _CACHED_PLANS:
                self._ready.clear()
            recipe = self._recipe._replace(shape=(n,))
            plan = plan_of(self._store.kernel, storage.columns.schema, recipe, None)
            positions = np.zeros((n, layout.POSITION_SIZE), np.int64)
            positions[:, layout.POSITION_COUNT] = positions[:, layout.POSITION_STEPS] = 1
            ready = self._ready[n] = plan, positions, positions[:, layout.POSITION_ROW]
        plan, positions, own = ready
        own[:] = rows
        return plan.gather(storage.columns, positions, storage.gamma)


class Windows:
    """Some of the n-step windows that a source has placed, before their batch is gathered.

    Each attribute is int64[m]. `at` says which of the positions they are, less any padding.
    """

    def __init__(self, positions: Array, at: Array, has_padding: bool) -> None:
        if has_padding:
            at = at[positions[at, layout.POSITION_STEPS] > 0]
        self.at, self._positions, self._own = at, positions, (own := positions.take(at, 0).T)
        self.rows, self.steps = own[layout.POSITION_ROW], own[layout.POSITION_STEPS]
        self.left = own[layout.POSITION_LEFT]  # From each one's first step to the end.

    @property
    def numbers(self) -> Array:
        """Of their first steps, in their episodes."""
        return np.asarray(self._own[layout.POSITION_NUMBER])

    def firsts(self, table: Array) -> Array:
        """Returns the row of the first step that each one's trajectory holds."""
        return np.asarray(table[self._own[layout.POSITION_ENTRY], layout.ROW])

    def end(self, is_terminal: Array, steps: Array | None = None) -> None:
        """Says anew whether each ends in a terminal state, and if so after how many steps."""
        ended, lines = is_terminal.nonzero()[0], self._positions.T
        lines[layout.POSITION_ENDING][self.at] = is_terminal * TERMINATED
        lines[layout.POSITION_LEFT][at := self.at[ended]] = 1 if steps is None else steps[ended]
        if steps is not None:
            self.steps[ended] = own = steps[ended]
            lines[layout.POSITION_COUNT][at] = lines[layout.POSITION_STEPS][at] = own
