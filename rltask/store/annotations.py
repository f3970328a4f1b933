"""Annotations: values that are given to steps after they were written.

A new name becomes a column of the field "annotations", which reads merge into the extras. A name
that the extras have is overwritten in place.
"""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rltask.episodes.timestep import TimeStep
from rltask.errors import InvalidData
from rltask.store.columns.columns import Columns
from rltask.store.snapshots import Snapshot
from rltask.store.storage import Storage
from rltask.system.atomic import at_once, setting
from rltask.values import fields, nest
from rltask.values.fields import Array, Field

_OWN_NAMES = {*fields.NAMES, *TimeStep._fields, "mask", "terminated", "truncated"}


def checked(columns: Mapping[str, Any], lead: tuple[int, ...]) -> dict[str, Field]:
    """Returns each value with one row for each key, where the keys' own axes are `lead`."""
    given = {}
    for name, value in columns.items():
        field = fields.required(name, value)
        for path, leaf in zip(field.structure.paths(name), field.columns, strict=True):
            if leaf.dtype.hasobject:
                raise InvalidData(f"{path} is text or a Ragged, but an annotation must be numbers.")
            if leaf.shape[: len(lead)] != lead:
                raise InvalidData(
                    f"{path} has shape {leaf.shape}, but keys of shape {(*lead, 2)} need numbers "
                    f"whose shape begins with {lead}."
                )
        rows = (
            leaf.reshape(int(np.prod(lead)), *leaf.shape[len(lead) :]) for leaf in field.columns
        )
        given[name] = Field(field.structure, tuple(rows))
    return given


def _by_name(columns: Columns, field: str) -> dict[str, Any]:
    held = columns.schema.fields.get(field)
    return dict(held.structure.build(iter(held.columns))) if held else {}


def write(storage: Storage, rows: Array, given: Mapping[str, Field]) -> None:
    """Annotates the steps that are held. A repeated row takes its last value."""
    columns, extras = storage.columns, _by_name(storage.columns, "extras")
    if taken := sorted(given.keys() & _OWN_NAMES - extras.keys()):
        raise InvalidData(
            f"{taken[0]!r} names a step's own field, which annotate cannot change. "
            f"Choose another name, such as 'new_{taken[0]}', and read it from the extras."
        )
    is_held = storage.locate(rows) >= 0
    if not is_held.any():
        return
    values = {n: f.structure.build(leaf[is_held] for leaf in f.columns) for n, f in given.items()}
    overwritten = {name: values.pop(name) for name in given if name in extras}
    incoming = {}
    if overwritten:
        incoming["extras"] = fields.from_leaves("extras", extras | overwritten)
    if values:
        incoming["annotations"] = fields.from_leaves("extras", values)
    columns, _ = columns.admitting([incoming], storage.ranges)
    names = storage.overwritten.union(overwritten)
    # A save that is under way has its own copy of what has been annotated before. A reader has not.
    if (
        shared := _changing_columns(columns, names)
        if storage.readers
        else _columns_of(columns, "extras", names - storage.overwritten)
    ):
        columns = columns.with_copies(shared)
    calls = setting(storage, columns=columns, overwritten=names, readers=weakref.WeakSet())
    for name, own in (("extras", overwritten), ("annotations", values)):
        for column, leaf in zip(
            _columns_of(columns, name, own), nest.flatten(own, name)[1], strict=True
        ):
            calls += columns.putting(column, rows[is_held], leaf)
    at_once(calls)


def _columns_of(columns: Columns, field: str, names: Collection[str]) -> list[int]:
    """Returns those of some of the extras, or of the annotations."""
    if not names:
        return []
    numbered = columns.schema.fields[field].structure.build(iter(columns.schema.spans[field]))
    return nest.flatten({name: numbered[name] for name in names}, field)[1]


def _changing_columns(columns: Columns, overwritten: Collection[str]) -> list[int]:
    return [
        *columns.schema.spans.get("annotations", ()),
        *_columns_of(columns, "extras", overwritten),
    ]


def saved(snapshot: Snapshot) -> tuple[Any, ...] | None:
    """Returns the overwritten names, some ranges of rows, and {column: a copy of those rows}."""
    if not (chosen := _changing_columns(snapshot.columns, snapshot.overwritten)):
        return None
    held = snapshot.columns.held_of(ranges := snapshot.ranges())
    return sorted(snapshot.overwritten), ranges, {at: held.whole(at) for at in chosen}


def restore(storage: Storage, names: list[str], ranges: Array, copies: dict[int, Array]) -> None:
    """The inverse of `saved`. Raises ValueError unless they fit the storage."""
    storage.overwritten, columns = frozenset(names), storage.columns
    if sorted(copies) != sorted(_changing_columns(columns, names)):
        raise ValueError("its annotations do not fit its columns")
    if ranges.shape[1:] != (2,) or (np.diff(ranges.ravel(), prepend=0) < 0).any():
        raise ValueError("the rows of its annotations are not in order")
    places = columns.places_of(ranges)
    for at, values in copies.items():
        column = columns.schema.columns[at]
        if (values.dtype, values.shape) != (column.dtype, (places.n_rows, *column.shape)):
            raise ValueError("its annotations do not fit its rows")
        places.write(at, values)
