"""Episodes as runs of one id in a table, and the signs that its rows are not in their order."""

import re
from collections.abc import Mapping

import numpy as np

from rltask.datasets import marks
from rltask.datasets.marks import Kind
from rltask.errors import InvalidData
from rltask.values import cells, checks, joining
from rltask.values.fields import Array, Field

_ENDINGS = (Kind.TERMINAL, Kind.TIMEOUT, Kind.NOT_TERMINAL, Kind.DONE, Kind.END, Kind.LISTED)
_SORT = "Sort the rows by episode and step, and filter only whole episodes."
_RENAME = "If that column means something else, rename it."


def ends_of(ids: Field) -> Array:
    """Returns bool[N]: whether the next row has another id, or there is none."""
    ends = np.zeros(len(ids.columns[0]), bool)
    for column in ids.columns:
        if column.dtype == bool:
            remedy = "Give ids, such as np.cumsum(done) - done."
            raise InvalidData(f"episodes names a column of booleans. {remedy}")
        ends[:-1] |= (column[1:] != column[:-1]).any(axis=tuple(range(1, column.ndim)))
    ends[-1] = True
    return ends


def check_ending(name: str, flags: Array, ends: Array) -> None:
    """Refuses an ending's flag that is set and then cleared again within one episode."""
    _refuse_any(
        name,
        flags[:-1] & ~flags[1:] & ~ends[:-1],
        "is set at row {}, but that episode goes on. Give each episode an id of its own, or drop "
        "the rows after its end.",
    )


def check(
    ids: Field, others: Mapping[str, Array], index: Array | None, lasts: Array, ends: Array
) -> None:
    """Refuses a table whose other columns show that a run of rows is not one episode, in order.

    Args:
        others: By path, the columns that have one number or text in each row.
        index: A DataFrame's. It and a column "index" stand in for a count of steps, if need be.
        lasts: bool[N], the last row of each run of one id.
        ends: bool[N], the last row of each episode.
    """
    goes_on, counters = ~ends[:-1], list[Array]()
    for name, values in others.items():
        kind = marks.kind_of(name)
        if kind in (Kind.EPISODE, Kind.ENVIRONMENT) and values.dtype != bool:
            problem = "changes after row {}, within an episode. Name it among the episodes."
            _refuse_any(name, (values[1:] != values[:-1]) & goes_on, problem)
        elif kind in (Kind.CLOCK, Kind.NUMBERED) and values.dtype.kind in "iuf":
            is_time = re.search("stamp|type", marks.squashed(name))
            counts = not is_time and joining.holds(np.dtype(np.int64), values)
            _check_clock(name, values, counts, goes_on)
            counters += [values] * counts
        elif kind is Kind.START and marks.are_flags(values):
            problem = "begins an episode after row {}, where the id stays. Give each its own."
            _refuse_any(name, (values[1:] != 0) & goes_on, problem)
        elif kind in _ENDINGS and marks.are_flags(values):
            check_ending(name, values != 0, ends)
    _check_returning(ids, np.flatnonzero(lasts), counters)
    if not counters and (rows := others.get("index")) is not None and rows.dtype.kind in "iu":
        _check_clock("index", rows, True, goes_on)
    if not counters and index is not None:
        remedy = "If the rows are in order, call reset_index(drop=True)."
        _check_clock("The frame's index", index, True, goes_on, remedy)


def _check_clock(
    name: str, values: Array, counts: bool, goes_on: Array, remedy: str = _RENAME
) -> None:
    problem = f"goes back after row {{}}, within an episode. {_SORT}"
    _refuse_any(name, (values[1:] < values[:-1]) & goes_on, problem, remedy)
    if counts and ((is_next := np.diff(values) == 1) & goes_on).any():
        problem = f"skips or repeats a step after row {{}}, within an episode. {_SORT}"
        _refuse_any(name, ~is_next & goes_on, problem, remedy)


def _check_returning(ids: Field, lasts: Array, counters: list[Array]) -> None:
    """Refuses the rows of an episode that goes on after rows of another.

    An id that comes back is a new episode, as in joined files, unless rows look interleaved.
    """
    lengths = np.diff(lasts, prepend=-1)
    parts = [cells.shown(column[lasts]).reshape(len(lasts), -1).tolist() for column in ids.columns]
    latest: dict[object, int] = {}
    for run, key in enumerate(zip(*(map(tuple, part) for part in parts), strict=True)):
        before, latest[key] = latest.get(key), run
        if before is not None:
            stop, start = lasts[before], lasts[run] + 1 - lengths[run]
            if 1 in (lengths[before], lengths[run]) or any(
                c[start] == c[stop] + 1 for c in counters
            ):
                raise InvalidData(
                    f"The episode of row {stop} goes on at row {start}, after rows of another. "
                    f"{_SORT} If they are two episodes, give each an id of its own."
                )


def _refuse_any(name: str, rows: Array, problem: str, remedy: str = _RENAME) -> None:
    if rows.any():
        shown = checks.brief(name) if remedy is _RENAME else name
        raise InvalidData(f"{shown} {problem.format(rows.argmax())} {remedy}")
