"""Bringing environments back to where a save left them, by playing their episodes again."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rltask.envs.normalizers import Normalizers
from rltask.envs.vectors import Vector
from rltask.store import Observed
from rltask.values import cells, checks, fields, joining, plain_fields
from rltask.values.fields import Array, Field
from rltask.values.pickling import Plain

MOST_BYTES = 32 << 20  # Of a log's memory. Every save writes the log, and a load plays all of it.
_ARRAY_BYTES, _SHORTEST = 128, 256


class CannotResume(Exception):
    """Open episodes cannot go on after a load. Its text says why not, as a clause."""


class ActionLog:
    """How each of n environments began its episode, and all their actions since."""

    def __init__(self, n: int) -> None:
        self._starts: list[Any] = [None] * n
        self._began = [0] * n  # In vector steps.
        self._actions: list[Any] = []  # Those of all vector steps but the first so many:
        self._dropped, self._trim_at = 0, _SHORTEST

    def begin(self, chosen: Iterable[int], starts: Sequence[Any]) -> None:
        for i in chosen:
            self._starts[i], self._began[i] = starts[i], self._dropped + len(self._actions)

    def add(self, actions: Any) -> None:
        """Takes a nest with one row for each environment, which nothing else may change."""
        self._actions.append(actions)
        if len(self._actions) >= self._trim_at:
            size = sum(c.nbytes + _ARRAY_BYTES for c in fields.required("actions", actions).columns)
            n = max(min(self._began) - self._dropped, len(self._actions) - MOST_BYTES // size, 0)
            self._actions, self._dropped = self._actions[n:], self._dropped + n
            self._trim_at = len(self._actions) * 9 // 8 + _SHORTEST

    def to_plain(self) -> Plain:
        """Returns the log in built-in types and arrays, or raises CannotResume if it is too long.

        Each action keeps its own dtype, since an environment's numbers may depend on that.
        """
        if (first := min(self._began)) < self._dropped:
            raise CannotResume(f"their actions take more than {MOST_BYTES >> 20} MiB")
        steps = (fields.required("actions", a) for a in self._actions[first - self._dropped :])
        runs = itertools.groupby(steps, lambda f: (f.structure, [c.dtype for c in f.columns]))
        stacked = (
            Field(structure, tuple(map(np.array, zip(*(f.columns for f in own), strict=True))))
            for (structure, _), own in runs
        )
        return {
            "starts": self._starts.copy(),
            "began": [began - first for began in self._began],
            "actions": list(map(plain_fields.to_plain, stacked)),
        }

    @classmethod
    def from_plain(cls, plain: Plain) -> "ActionLog":
        log = cls(0)
        log._starts, log._began = list(plain["starts"]), list(plain["began"])
        for run in filter(None, map(plain_fields.from_plain, plain["actions"])):
            room = 2 * MOST_BYTES // _ARRAY_BYTES - len(log._actions)
            steps = checks.integer("actions", len(run.columns[0]), most=room)
            log._actions += map(run.copy_out, range(steps))
        return log

    def play(
        self,
        vector: Vector,
        normalizers: Normalizers,
        held: Sequence[Observed | None],
        ended: Array,
    ) -> Field | None:
        """Brings a vector to the log's end, or raises. Returns its observations, if it has any.

        Args:
            held: What each environment must observe, or None if its episode is over.
            ended: Which must themselves say so in the last step. No other may at any time.
        """
        began, last, seen = np.array(self._began), len(self._actions), None
        statistics, is_open = normalizers.read(), np.array([own is not None for own in held])
        with normalizers.frozen_at(statistics):
            played = vector.replay(self._starts, began, self._actions, is_open)
            for t, (is_played, observations, done) in enumerate(played):
                seen = fields.required("observations", observations)
                for i in np.flatnonzero(is_played).tolist():
                    steps, own = t - self._began[i], held[i]
                    # Under the last statistics, only the last observation is as it was.
                    is_known = own and (t == last or "obs_rms" not in statistics)
                    stored = own(steps) if own and is_known else None
                    if done[i] != (ended[i] and t == last) or not _agree(
                        stored, seen.rows(i, i + 1)
                    ):
                        raise CannotResume(
                            f"environment {i} went another way at step {steps}, when it was given "
                            "the same seed and actions again"
                        )
        return seen


def _agree(stored: Field | None, seen: Field) -> bool:
    """Says whether an observation is the stored one, which `dtypes` may have rounded."""
    if stored is None:
        return True
    stored, seen = joining.completed(stored, seen), joining.completed(seen, stored)
    return stored.structure == seen.structure and all(
        cells.contents(ours) == cells.contents(new)
        if ours.dtype.hasobject
        else ours.tobytes() == new.astype(ours.dtype).tobytes()
        for ours, new in zip(stored.columns, seen.columns, strict=True)
    )


def in_classes_of(seen: Field | None, plain: Any) -> Field:
    """Returns saved observations in the environment's own classes, which a save does not keep."""
    saved = plain_fields.from_plain(plain)
    assert saved is not None
    return (
        Field(seen.structure, saved.columns)
        if seen and seen.structure == saved.structure
        else saved
    )
