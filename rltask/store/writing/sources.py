"""Turning a step's values into one array of rows for each column."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.store.storage import Storage
from rltask.values import fields, joining, nest
from rltask.values.fields import Array, Field, Fields

# A step's values are in this order. The observation is the one after the step.
NAMES = ("observations", "actions", "dist_inputs", "extras", fields.GAPS)

Sources = list[Array | None]  # None stands for zeros.
_Reader = Callable[[Any, Sources], bool]

_ONE_NUMBER = fields.plain(np.zeros(1, np.float32))


class Matcher:
    """Reads values that a schema takes as they are, which is nearly every step's, and so is quick.

    `lead` is the axis of the environments, or () if there is none.
    """

    def __init__(self, schema: Schema, lead: tuple[int, ...]) -> None:
        self.schema, self._lead = schema, lead
        self._nothing: Sources = [None] * len(schema.columns)
        self._marks = [schema.spans.get(mark, [0])[0] for mark in fields.MARKS.values()]
        self._all = np.ones(lead, bool)
        forms = tuple(
            schema.fields[name].structure.build(iter(schema.spans[name]))
            if name in schema.fields
            else None
            for name in NAMES
        )
        self.description = schema.roles, schema.examples, forms  # For the kernel's `step`.
        self._readers = [
            self._reader(schema.fields[name].structure, iter(schema.spans[name]))
            if name in schema.fields
            else lambda value, sources: False
            for name in NAMES
        ]

    def _reader(self, structure: nest.Structure, columns: Any) -> _Reader:
        if structure.kind == "none":
            return lambda value, sources: value is None
        if structure.kind == "leaf":
            return self._leaf_reader(next(columns))
        if structure.make and not isinstance(structure.make, type):
            return self._dataclass_reader(structure, columns)
        keys = structure.keys if structure.kind == "dict" else range(len(structure.children))
        children = [
            (key, self._reader(child, columns))
            for key, child in zip(keys, structure.children, strict=True)
        ]
        is_dict, make = structure.kind == "dict", structure.make or tuple

        def read(value: Any, sources: Sources) -> bool:
            if not (isinstance(value, dict) if is_dict else type(value) is make) or len(
                value
            ) != len(children):
                return False
            for key, child in children:
                if (is_dict and key not in value) or not child(value[key], sources):
                    return False
            return True

        return read

    def _dataclass_reader(self, structure: nest.Structure, columns: Any) -> _Reader:
        readers = [self._leaf_reader(next(columns)) for _ in structure.paths("")]

        def read(value: Any, sources: Sources) -> bool:
            given, leaves = nest.flatten(value, "A step")
            pairs = zip(readers, leaves, strict=True)
            return given == structure and all(reader(leaf, sources) for reader, leaf in pairs)

        return read

    def _leaf_reader(self, at: int) -> _Reader:
        dtype, shape = self.schema.columns[at].dtype, self._lead + self.schema.columns[at].shape
        is_cells, ndarray = dtype.hasobject, np.ndarray
        may_narrow = (
            self.schema.columns[at].field == "observations"
            and dtype.kind == "f"
            and self.schema.columns[at].shape
        )

        def read(value: Any, sources: Sources) -> bool:
            if type(value) is not ndarray or is_cells:
                if value is None or isinstance(value, tuple | dict):
                    return False
                try:
                    value = fields.as_leaf(value, "")
                except InvalidData:  # `admitted` will say so, with the leaf's path.
                    return False
            if value.dtype is not dtype or not value.flags.c_contiguous:
                if not _always_holds(dtype, value.dtype) or (
                    may_narrow and value.dtype == np.uint8
                ):
                    return False
                value = value.astype(dtype, order="C")
            sources[at] = value
            return value.shape == shape  # type: ignore[no-any-return]

        return read

    def match(self, values: Sequence[Any]) -> Sources | None:
        """Takes a step's values, or an observation alone. Returns None unless they fit."""
        sources = self._nothing.copy()
        observation, action, dist_inputs, extras, gaps = self._readers
        fits = observation(values[0], sources) and (
            len(values) == 1
            or (
                action(values[1], sources)
                and (values[2] is None or dist_inputs(values[2], sources))
                and (values[3] is None or extras(values[3], sources))
                and (values[4] is None or gaps(values[4], sources))
            )
        )
        for at, value in zip(self._marks, values[2:], strict=False):
            if value is not None and fits:
                sources[at] = self._all
        return sources if fits else None


@functools.cache
def _always_holds(dtype: np.dtype[Any], given: np.dtype[Any]) -> bool:
    if dtype == given or not {dtype.kind, given.kind} <= set("biufc"):
        return dtype == given
    is_rounded = given.kind in "iu" and dtype.kind in "fc" and given.itemsize == 8
    return not is_rounded and bool(np.can_cast(given, dtype))


def as_rows(given: dict[str, Field | None], lead: tuple[int, ...]) -> Fields:
    """Returns fields with a row axis, which `lead` says that they have already or not."""
    rows = {name: field if lead else field.as_row() for name, field in given.items() if field}
    for name, field in rows.items():
        for leaf, column in enumerate(field.columns):
            if lead and column.shape[:1] != lead:
                raise InvalidData(
                    f"{field.structure.paths(name)[leaf]} has shape {column.shape}, but it needs a "
                    f"first axis of {lead[0]}: one row for each environment."
                )
    return rows


def admitted(storage: Storage, incoming: list[Fields]) -> tuple[Columns, list[Sources]]:
    """Returns a tape whose schema has grown to take some values, and the sources of each."""
    incoming[-1] = fields.marked(incoming[-1]) | {"rewards": _ONE_NUMBER, "returns": _ONE_NUMBER}
    columns, completed = storage.columns.admitting(incoming, storage.ranges, storage.narrowed)
    all_sources = []
    for given in completed:
        sources: Sources = [None] * len(columns.schema.columns)
        for at, column in enumerate(columns.schema.columns):
            if column.field in given and column.field not in ("rewards", "returns"):
                leaf = given[column.field].columns[column.leaf]
                sources[at] = rows = np.zeros(leaf.shape, column.dtype)
                joining.assign(rows, slice(None), leaf)
        all_sources.append(sources)
    return columns, all_sources
