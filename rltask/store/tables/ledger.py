"""Lines of integers that are added at one end and mostly leave from the other."""

from typing import Any

import numpy as np

from rltask.system.atomic import at_once, setting
from rltask.system.counters import Counter
from rltask.values.fields import Array


class Ledger:
    """The base of the table and the insertion log: `array[lo:hi]`, sorted by the column `key`."""

    lo: Counter
    hi: Counter
    array: Array
    # `cells[line, column]` is several times as quick as NumPy's indexing, for one number.
    cells: Any
    keys: Any
    generation: object  # Replaced whenever a line moves to another index.

    def __init__(self, counters: Any, width: int, key: int) -> None:
        self.counters, self._key = counters, key
        self._hold(np.zeros((0, width), np.int64), 1)

    def _hold(self, lines: Array, spare: int, **along: Any) -> None:
        room = np.zeros((int(1.5 * (len(lines) + spare)) + 4, lines.shape[1]), np.int64)
        room[: len(lines)] = lines
        views = {"array": room, "cells": room.data, "keys": room[:, self._key].data}
        at_once(setting(self, **views, **along, lo=0, hi=len(lines), generation=object()))

    def lines(self) -> Array:
        """Returns those that a move to new memory keeps."""
        return self.array[self.lo : self.hi]

    def make_room(self, n: int, spare: int = 0) -> None:
        """Sees to it that n lines can be written from `hi` on. If they must move, `spare` can."""
        if self.hi + n > len(self.array):
            self._hold(self.lines(), max(n, spare))
