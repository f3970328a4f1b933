"""Entries of a table of steps that say where its episodes end, known by their names."""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidData
from rltask.values import checks, fields
from rltask.values.fields import Array

_EPISODE = (
    "(episodes?|eps?|trajs?|trajectory|trajectories|rollout|path|demo|sequence|seq|mdp|session)"
)
_OF = f"(is|was|has|next|real|true|env|game|{_EPISODE})"
_AS = "s?(flags?|float|masks?|idxs?|index|indices)?"
_ID = "(ids?|idxs?|index|indexes|indices|num|number|no)"


class Kind(enum.Enum):
    """What an entry says. A value matches names in lower case, without their punctuation."""

    NUMBERED = "seq(uence)?(num|number|no)"  # ReAgent's count of steps. It is read as a CLOCK.
    LISTED = f"{_EPISODE}terminals?"  # d3rlpy's list of all ends, which overrules the terminals.
    TERMINAL = f"{_OF}{{0,2}}(terminal|terminated?|termination){_AS}"
    NOT_TERMINAL = "timelimittruncated"  # gym's, which is set only where `done` is no terminal.
    TIMEOUT = f"{_OF}{{0,2}}(timeout|timedout|truncated?|truncation|trunc|timelimitreached){_AS}"
    DONE = f"{_OF}{{0,2}}done{_AS}"  # May leave out the timeouts.
    END = f"{_OF}{{1,2}}(last|end|ended|over|finished|final)(step)?{_AS}|endof{_EPISODE}|eoe"
    START = f"{_OF}{{1,2}}(first|start|begin|init|offset)(step)?{_AS}|(new|startof){_EPISODE}"
    EPISODE = f"episodes?|{_EPISODE}{_ID}"
    LENGTHS = f"{_EPISODE}(l|lens?|lengths?)"
    SIZES = "lengths|lens"  # LENGTHS, if they add up to the rows.
    # The rest mean different things to different writers, so they are only checked.
    LIMIT = f"max{_EPISODE}(len|length|steps)|timelimit"
    COUNT = f"(n|num|total){_EPISODE}"
    EITHER = f"((first|last)(step)?|start|end|{_OF}?(reset|boundary|boundarie)){_AS}"
    ENVIRONMENT = f"(env|worker){_ID}"
    CLOCK = (
        f"t|({_EPISODE}|time|elapsed)?steps?|(step|frame)({_ID}|count|counter)|"
        "timestamps?|steptypes?"
    )
    GOES_ON = "masks?|discounts?|(not|non)(done|terminal)s?|continues?"
    VALID = "valids"


class Mark(NamedTuple):
    """What one entry says of N rows."""

    name: str
    kind: Kind
    ends: Array  # bool[N]: whether an episode ends with each row.
    values: Array  # Flat, as they were given.


def squashed(name: object) -> str:
    return re.sub("[^a-z0-9]", "", str(name).lower())


def kind_of(name: str) -> Kind | None:
    """Goes by the last part of a name such as "infos/TimeLimit.truncated", or by the last two."""
    parts = re.split("[/.]", name)
    tails = [squashed("".join(parts[-2:])), squashed(parts[-1])]
    return next((k for tail in tails for k in Kind if re.fullmatch(k.value, tail)), None)


def flags(name: str, value: Any, n: int) -> Array:
    """Returns bool[n] for zeros and ones of any dtype, of shape [n] or [n, 1]."""
    values = _as_array(value)
    if not _is_column(values, n):
        raise InvalidData(f"{name} has shape {values.shape}, but there are {n} rewards.")
    if not are_flags(values):
        raise InvalidData(f"{name} is {checks.brief(values)}, but it must hold only 0 and 1.")
    return values.reshape(n).astype(bool)


def among(entries: Mapping[str, Any], n: int, prefix: str = "") -> Iterator[Mark]:
    """Yields the marks in a nest, and in its record arrays and lists of dicts, as infos may be."""
    for key, value in entries.items():
        name = f"{prefix}{key}"
        if isinstance(value, np.ndarray) and value.dtype.names and not kind_of(name):
            value = {part: value[part] for part in value.dtype.names}
        if isinstance(value, Mapping):
            yield from among(value, n, name + "/")
        elif _are_dicts(value):
            yield from among(_columns(value), n, name + "/")
        elif value is not None and (kind := kind_of(name)):
            kind, values = _settled(kind, _as_array(value), n)
            try:
                ends = _ends(kind, values, n)
            except (TypeError, ValueError):
                raise InvalidData(
                    f"{checks.brief(name)} looks like an episode boundary, but its values "
                    f"{checks.brief(values)}, of shape {values.shape}, mark no ends among {n} "
                    "rows. Give 0 or 1 for each row as timeouts in its place, or rename it."
                ) from None
            if ends is not None:
                yield Mark(name, kind, ends, values.ravel())


def _columns(rows: Any) -> dict[Any, list[Any]]:
    """Returns what every dict has, and the flags that only some have, as False in the rest."""
    columns = {}
    for key in filter(lambda key: kind_of(str(key)), {key: 0 for row in rows for key in row}):
        given = [row[key] for row in rows if key in row]
        if len(given) == len(rows) or are_flags(_as_array(given)):
            columns[key] = [row.get(key, False) for row in rows]
    return columns


def _settled(kind: Kind, values: Array, n: int) -> tuple[Kind, Array]:
    """Returns the kind and values of an entry whose name can mean several things."""
    if kind is Kind.NUMBERED:
        return Kind.CLOCK, values
    if kind is Kind.SIZES and values.dtype.kind in "iu" and values.size < n == values.sum():
        return Kind.LENGTHS, values
    if kind is Kind.LIMIT and n > 1 and _is_column(values, n) and are_flags(values):
        return Kind.TIMEOUT, values
    if kind is Kind.EPISODE and values.dtype == bool:  # Gymnasium's "_episode".
        return Kind.DONE, values
    if kind is Kind.EPISODE and values.ndim < 2 and not _is_column(values, n):
        return Kind.COUNT, np.array(values.size)
    if kind is Kind.LENGTHS and (values.size == 1 or _is_column(values, n)):
        return Kind.LIMIT, values
    return kind, values


def _ends(kind: Kind, values: Array, n: int) -> Array | None:
    """Returns where an entry ends episodes, or None if its shape shows it to be something else."""
    is_column, flat = _is_column(values, n), values.ravel()
    is_numeric = values.dtype.kind in "biuf"
    if kind is Kind.SIZES:
        return None
    if kind in (Kind.COUNT, Kind.LIMIT):
        return np.zeros(n, bool) if is_numeric and (is_column or flat.size == 1) else None
    if kind in (Kind.EPISODE, Kind.ENVIRONMENT) and is_column:
        ids = flat if values.dtype.kind in "iuSU" else _whole(flat)
        return np.append(ids[1:] != ids[:-1], True)[:n]
    if kind in (Kind.ENVIRONMENT, Kind.CLOCK, Kind.GOES_ON, Kind.VALID):
        if not (is_column and is_numeric):
            return None
        return np.append(flat[1:] < flat[:-1], True)[:n] if kind is Kind.CLOCK else flat == 0
    if kind is Kind.LENGTHS:
        is_sound = (lengths := _whole(flat)).sum() == n and ((lengths > 0) & (lengths <= n)).all()
        return _before(np.cumsum(lengths), n) if is_sound else _unreadable()
    if is_column and are_flags(values):
        return np.append(flat[1:], 1)[:n] != 0 if kind is Kind.START else flat.astype(bool)
    if kind is Kind.EITHER and not (values.ndim == 1 and 1 < len(values) < n and is_numeric):
        return None
    rows = _whole(flat)  # The numbers of rows, such as Diffusion Policy's `episode_ends`.
    if values.ndim == 1 and len(rows) and (np.diff(rows) > 0).all() and rows[0] >= 0:
        if kind in (Kind.START, Kind.EITHER) and rows[0] == 0 and 1 < rows[-1] <= n:
            return _before(rows, n)
        if kind in (Kind.END, Kind.EITHER) and rows[-1] in (n - 1, n):
            return _before(rows + n - rows[-1], n)
    return _unreadable()


def _unreadable() -> Array:
    raise ValueError


def _before(rows: Array, n: int) -> Array:
    ends = np.zeros(n + 1, bool)
    ends[rows] = ends[n] = True
    return ends[1:]


def _whole(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64) if values.dtype.kind in "biuf" else _unreadable()
    return whole if (whole == values).all() else _unreadable()


def _as_array(value: Any) -> Array:
    try:
        values = np.asarray(value)
        return np.array(values.tolist()) if values.dtype.hasobject else values
    except ValueError:  # Rows of several lengths.
        return np.fromiter(value, object)


def _is_column(values: Array, n: int) -> bool:
    return values.shape[:1] == (n,) and values.size == n


def are_flags(values: Array) -> bool:
    return fields.is_numeric(values.dtype) and bool(((values == 0) | (values == 1)).all())


def _are_dicts(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and all(isinstance(row, Mapping) for row in value)
