"""Annotations: values that are given to steps after they were written.

A new name becomes a column of the field "annotations", which reads merge into the extras. A name
that the extras have is overwritten in place.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rltask.episodes.timestep import TimeStep
from rltask.errors import InvalidData
from rltask.kernel.layout import LANE_ROWS
from rltask.store import changes
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.store.snapshots import Snapshot
from rltask.store.storage import Storage
from rltask.system.atomic import Call, at_once, setting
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
                raise InvalidData(
                    f"{path} is text, bytes or a Ragged, but an annotation must be numbers."
                )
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


def annotations_at(given: Mapping[str, Field], chosen: Array) -> dict[str, Any]:
    """Returns some rows of what `checked` has returned, as nests."""
    return {n: f.structure.build(leaf[chosen] for leaf in f.columns) for n, f in given.items()}


def _admitting(
    columns: Columns, held: Callable[[], Any], given: Mapping[str, Field], is_held: Array
) -> tuple[Columns, dict[str, Any], dict[str, Any]]:
    """Returns columns that take the held rows, the values among the extras, and the others."""
    extras = _by_name(columns, "extras")
    if taken := sorted(given.keys() & _OWN_NAMES - extras.keys()):
        raise InvalidData(
            f"{taken[0]!r} names a step's own field, which annotate cannot change. "
            f"Choose another name, such as 'new_{taken[0]}', and read it from the extras."
        )
    if not is_held.any():
        return columns, {}, {}
    values = annotations_at(given, is_held)
    overwritten = {name: values.pop(name) for name in given if name in extras}
    incoming = {}
    if overwritten:
        incoming["extras"] = fields.from_leaves("extras", extras | overwritten)
    if values:
        incoming["annotations"] = fields.from_leaves("extras", values)
    return columns.admitting([incoming], held)[0], overwritten, values


def annotated_schema(schema: Schema, given: Mapping[str, Field], is_held: Array) -> Schema:
    """Returns the schema that all shards need for these annotations. Or it refuses them."""
    return _admitting(Columns(schema), list, given, is_held)[0].schema


def write(storage: Storage, rows: Array, given: Mapping[str, Field]) -> None:
    """Annotates the steps that are held. A repeated row takes its last value."""
    is_held = storage.locate(rows) >= 0
    columns, overwritten, values = _admitting(storage.columns, storage.ranges, given, is_held)
    if not is_held.any():
        return
    names = storage.overwritten.union(overwritten)
    # A save that is under way gets the old values of what was annotated before. A reader does not.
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
    size = sum(columns.schema.columns[at].row_bytes for at in _changing_columns(columns, names))
    _noted(storage.annotated, rows[is_held], storage.n_rows * min(size / 4, 16), calls)


def _noted(log: changes.Changes, rows: Array, room: float, calls: list[Call]) -> None:
    """Makes the calls that write to some rows, such that saves know of it."""
    log.pending = rows
    if log.log:
        log.note(rows, room)
    at_once(calls)
    log.pending = None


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


def mark(storage: Storage, columns: Columns) -> changes.Mark | None:
    """Returns the present moment of the annotations, if there are any."""
    own = [columns.schema.columns[at] for at in _changing_columns(columns, storage.overwritten)]
    form = [(column.name, column.dtype, column.shape) for column in own]
    return storage.annotated.mark(form, np.array(storage.lanes.ends)) if own else None


def _examples(columns: Columns, chosen: list[int]) -> list[Array]:
    own = (columns.schema.columns[at] for at in chosen)
    return [np.zeros((0, *column.shape), column.dtype) for column in own]


class FrozenAnnotations(changes.Frozen):
    """The annotated columns at a snapshot's moment, by row: the new names, then the overwritten."""

    def __init__(self, snapshot: Snapshot, moment: changes.Mark, in_lanes: Array) -> None:
        """`in_lanes` has open episodes' rows, which a later trajectory's stacks may read."""
        self._in_lanes = in_lanes - [0, 1]
        self._table, self._columns = snapshot.trajectories, snapshot.columns
        self._chosen = _changing_columns(snapshot.columns, snapshot.overwritten)
        self.examples = _examples(snapshot.columns, self._chosen)
        self.description = {"overwritten": sorted(snapshot.overwritten)}
        super().__init__(moment)

    @functools.cached_property
    def _held(self) -> Array:
        """The steps' rows. A final observation's is left out, since it may become a step's."""
        steps = np.stack([self._table.floor, self._table.row + self._table.steps], axis=1)
        ranges = changes.united(steps, self._in_lanes)
        return np.asarray(ranges[ranges[:, 0] < ranges[:, 1]])

    def held(self, column: int) -> Array:
        return self._held

    def read(self, column: int, ranges: Array) -> Array:
        return self._columns.places_of(ranges).whole(self._chosen[column])

    def keep_rows(self, rows: Array) -> None:
        for column in range(len(self._chosen)):
            self.keep(column, rows)

    def _split(self, lane_ends: Array) -> tuple[Array, Array]:
        """Returns the ranges that were steps at these ends of the lanes, and the new held ones."""
        firsts = np.arange(len(self.mark.state)) * LANE_ROWS
        edges = np.append(lane_ends - 1, firsts[len(lane_ends) :])
        old, new = np.stack([firsts, edges], 1), np.stack([edges, firsts + LANE_ROWS], 1)
        return old, changes.shared(self._held, new)

    def _is_in_parts(self, column: int) -> bool:
        return self._columns.schema.columns[self._chosen[column]].field == "extras"

    def blank(self, column: int, since: changes.Mark | None) -> Array:
        if self._is_in_parts(column):
            return changes.NO_RANGES
        return self._split(since.state)[1] if since else self._held

    def _differing(self, rows: Array, state: Any) -> list[Array]:
        old, new = self._split(state)
        old = changes.shared(self._held, changes.shared(old, changes.ranges_of(rows)))
        # A part may be written with newer values than the save's, so it cannot be relied on.
        both = changes.united(old, new)
        return [both if self._is_in_parts(at) else old for at in range(len(self._chosen))]


def restore(storage: Storage, loaded: changes.Loaded) -> None:
    """Gives a storage its saved annotations."""
    storage.overwritten, columns = frozenset(loaded.description["overwritten"]), storage.columns
    chosen = _changing_columns(columns, storage.overwritten)
    loaded.read(
        _examples(columns, chosen),
        lambda at, ranges, values: columns.places_of(ranges).write(chosen[at], values),
    )
