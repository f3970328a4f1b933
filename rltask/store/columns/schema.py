"""The schema: which columns a store has, with their shapes and dtypes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import STEP_FIELDS, Branch, Form, Role
from rltask.values import fields, joining, nest, summaries
from rltask.values.fields import Array, Field, Fields

_SHOWN_AS = {"annotations": "extras", fields.GAPS: "step_discounts"}
_ROLES = {
    "observations": Role.OBSERVATION,
    "rewards": Role.REWARD,
    "has_dist_inputs": Role.HAS_DIST_INPUTS,
    "has_extras": Role.HAS_EXTRAS,
    "returns": Role.RETURN,
    fields.GAPS: Role.GAP,
}


class Column(NamedTuple):
    """One leaf of one field. `shape` is that of a single row."""

    field: str
    leaf: int
    path: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    name: str = ""  # Its path as a Python expression, which no other column has. Saves use it.

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def gathered_bytes(self) -> int:
        """The size of a row to the gather, which copies no cells."""
        return 0 if self.dtype.hasobject else self.row_bytes


class Schema:
    """Immutable. Built from example fields, whose rows it does not keep."""

    def __init__(self, examples: Fields) -> None:
        self.fields = {
            name: _without_rows(examples[name], [c.dtype for c in examples[name].columns])
            for name in fields.NAMES
            if name in examples
        }
        self.columns: list[Column] = []
        self.spans: dict[str, range] = {}  # Which of the columns each field has.
        for name, field in self.fields.items():
            self.spans[name] = range(len(self.columns), len(self.columns) + len(field.columns))
            spelt = field.structure.expressions(name)
            for leaf, path in enumerate(field.structure.paths(_SHOWN_AS.get(name, name))):
                array = field.columns[leaf]
                self.columns.append(
                    Column(name, leaf, path, array.dtype, array.shape[1:], spelt[leaf])
                )
        self.row_bytes = sum(column.row_bytes for column in self.columns)
        self.cells = [i for i, column in enumerate(self.columns) if column.dtype.hasobject]
        self.form = Form(
            np.array([_ROLES.get(c.field, Role.STEP) for c in self.columns], np.int64),
            tuple(c for field in self.fields.values() for c in field.columns),
            tuple(
                _form_of(self.fields[n].structure, iter(self.spans[n]))
                if n in self.fields
                else None
                for n in STEP_FIELDS
            ),
        )
        names = [
            self.fields[n].structure.keys for n in ("extras", "annotations") if n in self.fields
        ]
        if len(names) == 2 and (shared := set(names[0]) & set(names[1])):
            raise InvalidData(f"extras has {sorted(shared)}, as the annotations do. Rename that.")

    def summary(self) -> list[str]:
        """Returns each column's path, dtype and shape, but for the store's own marks."""
        shown = (c for c in self.columns if c.field not in fields.MARKS.values())
        as_drawn = {fields.GAPS: np.dtype(np.float32)}
        return [summaries.leaf(c.path, as_drawn.get(c.field, c.dtype), c.shape) for c in shown]

    def cast(self, name: str, field: Field) -> list[Array]:
        """Returns the leaves of a field that it has joined, in their columns' dtypes."""
        pairs = zip(self.fields[name].columns, field.columns, strict=True)
        return [joining.assignable(own, new).astype(own.dtype, copy=False) for own, new in pairs]

    def joined(
        self,
        incoming: Sequence[Fields],
        stored: Callable[[int], Iterable[Array]],
        narrowed: joining.Narrowed,
    ) -> "Schema":
        """Returns a schema that also takes the incoming fields: this one, if it already does.

        `stored(i)` yields what column i holds.
        """
        changed = {}
        for name in fields.NAMES:
            new = [given[name] for given in incoming if name in given]
            if not new:
                continue
            held, span = self.fields.get(name, new[0]), self.spans.get(name)

            def values(leaf: int, span: range | None = span) -> Iterable[Array]:
                return stored(span[leaf]) if span else ()

            dtypes = joining.joint_dtypes(name, held, new, values, narrowed)
            latest = new[-1] if has_other_classes(held.structure, new[-1].structure) else held
            if not span or latest is not held or dtypes != [c.dtype for c in held.columns]:
                changed[name] = _without_rows(latest, dtypes)
        return Schema(self.fields | changed) if changed else self


def has_other_classes(held: nest.Structure, given: nest.Structure) -> bool:
    """Says whether a store is to take up the given classes, as it does after a load."""
    if given is held:
        return False
    classes = given.classes()
    return classes != held.classes() and not any(map(nest.is_generated, classes))


def _form_of(structure: nest.Structure, columns: Iterator[int]) -> Branch | int | None:
    if structure.kind in ("leaf", "none"):
        return structure.build(columns)  # type: ignore[no-any-return]
    parts = tuple(_form_of(child, columns) for child in structure.children)
    by_key = dict(zip(structure.keys, parts, strict=True))
    return Branch(structure.make or tuple, by_key if structure.kind == "dict" else parts)


def _without_rows(field: Field, dtypes: Sequence[np.dtype[Any]]) -> Field:
    pairs = zip(field.columns, dtypes, strict=True)
    return Field(field.structure, tuple(np.zeros((0, *c.shape[1:]), d) for c, d in pairs))
