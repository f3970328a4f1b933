"""Where a step's next observation is not the following row's observation."""

import numpy as np

from rltask.values import joining
from rltask.values.fields import Array, Field

# For each narrow float: the most by which rounding to it moves a value x is a * |x| + b. Both are
# a little over half a step, since a value may have been rounded twice.
_ROUNDING = {
    "float32": (0.51 * 2**-23, 2**-149),
    "float16": (0.51 * 2**-10, 2**-24),
    "bfloat16": (0.51 * 2**-7, 2**-133),
}
_BLOCK = 1 << 18  # Values compared at a time.


def find(observations: Field, following: Field) -> Array:
    """Returns bool[N], of which the last is False. NaN equals NaN, and rounding is no jump."""
    jumps = np.zeros(len(observations.columns[0]), bool)
    for seen, after in zip(observations.columns, following.columns, strict=True):
        jumps[:-1] |= _column_jumps(seen[1:], after[:-1])
    return jumps


def _column_jumps(a: Array, b: Array) -> Array:
    names = {a.dtype.name, b.dtype.name}
    are_floats = all("float" in name for name in names)
    jumps = _differ(a, b, [*names & _ROUNDING.keys()] if are_floats and len(names) == 2 else [])
    for name in ("float32", "float16"):  # One of them may have been narrow, and widened since.
        if are_floats and 2 * jumps.sum() > len(jumps) and _was(name, a) != _was(name, b):
            fewer = _differ(a, b, [name])
            jumps = fewer if 2 * fewer.sum() <= len(jumps) else jumps
    return jumps


def _was(name: str, column: Array) -> bool:
    """Says whether a column's values may have come from a float of this name."""
    return all(joining.holds(np.dtype(name), column[rows]) for rows in _blocks(column))


def _blocks(column: Array) -> list[slice]:
    rows = max(_BLOCK // max(column[:1].size, 1), 1)
    return [slice(start, start + rows) for start in range(0, len(column), rows)]


def _differ(first: Array, second: Array, roundings: list[str]) -> Array:
    """Says for each row whether any value differs by more than rounding to those floats would."""
    differ = np.zeros(len(first), bool)
    for rows in _blocks(first):
        a, b = first[rows], second[rows]
        if roundings:
            a, b = a.astype(np.float64), b.astype(np.float64)
        is_other = (a != b) & ((a == a) | (b == b))
        for share, least in map(_ROUNDING.__getitem__, roundings):
            with np.errstate(invalid="ignore", over="ignore"):
                is_other &= ~(abs(a - b) <= share * np.minimum(abs(a), abs(b)) + least)
        differ[rows] = is_other.any(axis=tuple(range(1, a.ndim)))
    return differ
