"""The table's entries in the order of their rows, which finds the trajectory that a key is in."""

from typing import NamedTuple

import numpy as np

from rltask.kernel.layout import FLAGS, GONE, ROW, STEPS
from rltask.store.tables.table import Table
from rltask.values.fields import Array

_RATIO, _SMALLEST = 8, 1024  # Each level has so many times the entries of the next, and so many.


class _Level(NamedTuple):
    """Some entries, by the first rows that they had when they were sorted. It begins with -1."""

    rows: Array
    at: Array


class RowOrder:
    """An entry never reaches into another's rows, so only new ones have to be sorted in."""

    def __init__(self, table: Table) -> None:
        self._table = table
        # The table's generation, its first index that no level has, and the levels, oldest first.
        self._sorted: tuple[object, int, list[_Level]] = None, 0, []

    def locate(self, rows: Array) -> Array:
        """Returns the index of the entry that holds the step on each row, or -1."""
        first, *later = self._levels()
        found = np.maximum(first.rows.searchsorted(rows, side="right") - 1, 0)
        best, at = first.rows[found], first.at[found]
        for level in later:
            found = np.maximum(level.rows.searchsorted(rows, side="right") - 1, 0)
            is_nearer = level.rows[found] >= best
            best, at = np.maximum(level.rows[found], best), np.where(is_nearer, level.at[found], at)
        own = self._table.array.take(at, 0)
        offsets = rows - own[..., ROW]
        is_held = (offsets >= 0) & (offsets < own[..., STEPS]) & (own[..., FLAGS] & GONE == 0)
        return np.where(is_held, at, -1)

    def _levels(self) -> list[_Level]:
        table, (generation, start, levels) = self._table, self._sorted
        if generation is not table.generation:
            start, levels = table.lo, []
        elif start == table.hi:
            return levels
        at, levels = np.arange(start, table.hi), levels.copy()
        rows = table.array[start : table.hi, ROW]
        while levels and len(levels[-1].at) < max(_RATIO * len(at), _SMALLEST):
            last = levels.pop()
            rows, at = np.append(last.rows[1:], rows), np.append(last.at[1:], at)
        order = rows.argsort(kind="stable")  # It merges what is in order already.
        levels.append(_Level(np.append(-1, rows[order]), np.append(-1, at[order])))
        self._sorted = table.generation, table.hi, levels
        return levels
