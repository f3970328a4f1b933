"""The general gather: any rows, by number. Call both functions within one `store.entered()`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.kernel import layout
from rltask.store import reading
from rltask.store.drawing.plan import Plan, Recipe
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


@functools.lru_cache(maxsize=64)
def _plan(kernel: Any, schema: Any, members: tuple[Any, ...], *rest: Any) -> Plan:
    return Plan(kernel, schema, Recipe(dict(members), *rest), None)
