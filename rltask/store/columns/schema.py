"""The schema: which columns a store has, with their shapes and dtypes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import STEP_FIELDS, Branch, Form, Role
from rltask.values import absent, dtypes, fields, joining, nest, summaries
from rltask.values.dtypes import Dtypes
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
    """A store's columns, as some example fields have them. It keeps no rows, and never changes.

    `fixed` is the store's setting `dtypes`, which overrides the examples' own.
    """

    def __init__(self, examples: Fields, fixed: Dtypes = dtypes.NONE) -> None:
        self.dtypes, self.fields = dict(fixed), Fields()
        self.fixed: dict[str, list[int]] = {}  # Which of each field's leaves have a fixed dtype.
        for name in filter(examples.__contains__, fields.NAMES):
            field = examples[name]
            own = dtypes.of_leaves(fixed, _SHOWN_AS.get(name, name), field)
            self.fixed[name] = [leaf for leaf, dtype in enumerate(own) if dtype is not None]
            self.fields[name] = _without_rows(field, own)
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
                self._form_of(self.fields[n].structure, iter(self.spans[n]), n == "observations")
                if n in self.fields
                else None
                for n in STEP_FIELDS
            ),
            np.array([c.leaf in self.fixed[c.field] for c in self.columns], bool),
        )
        names = [
            self.fields[n].structure.keys for n in ("extras", "annotations") if n in self.fields
        ]
        if len(names) == 2 and (shared := set(names[0]) & set(names[1])):
            raise InvalidData(f"extras has {sorted(shared)}, as the annotations do. Rename that.")

    def _form_of(
        self, structure: nest.Structure, columns: Iterator[int], may_lack: bool
    ) -> Branch | int | None:
        if structure.kind in ("leaf", "none"):
            return structure.build(columns)  # type: ignore[no-any-return]
        may_lack = may_lack and not isinstance(structure.make, nest.Maker)
        parts = tuple(self._form_of(child, columns, may_lack) for child in structure.children)
        if structure.kind != "dict":
            return Branch(structure.make or tuple, parts)
        by_key: dict[Any, Any] = dict(zip(structure.keys, parts, strict=True))
        flags = {
            key: flag
            for key, flag in absent.flags_of(structure).items()
            if may_lack and by_key[key] is not None
            if (own := self.columns[by_key[flag]]).dtype.kind == "b" and not own.shape
        }
        return Branch(structure.make, by_key, flags or None)

    def having(self, examples: Fields) -> "Schema":
        """Returns it with these fields, in place of its own of the same names."""
        return Schema(self.fields | examples, self.dtypes) if examples else self

    def summary(self) -> list[str]:
        """Returns each column's path, dtype and shape, but for the store's own marks."""
        shown = (c for c in self.columns if c.field not in fields.MARKS.values())
        as_drawn = {fields.GAPS: np.dtype(np.float32)}
        return [summaries.leaf(c.path, as_drawn.get(c.field, c.dtype), c.shape) for c in shown]

    def check_first(self, observations: Field) -> None:
        """Refuses what `dtypes` does, of observations that do not join the schema yet."""
        if self.dtypes:
            Schema({}, self.dtypes).joined([{"observations": observations}], lambda _: (), None)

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
        firsts = {
            n: f for given in incoming[::-1] for n, f in given.items() if n not in self.fields
        }
        base, changed = self.having(firsts), {}
        for name, held in base.fields.items():
            new = [given[name] for given in incoming if name in given]
            if not new:
                continue
            span, fixed = self.spans.get(name), base.fixed[name]

            def values(leaf: int, span: range | None = span) -> Iterable[Array]:
                return stored(span[leaf]) if span else ()

            joint = joining.joint_dtypes(name, held, new, values, narrowed, fixed)
            for leaf, field in itertools.product(fixed, new):
                column = base.columns[base.spans[name][leaf]]
                dtypes.check(column.path, column.dtype, field.columns[leaf])
            latest = new[-1] if has_other_classes(held.structure, new[-1].structure) else held
            if latest is not held or joint != [c.dtype for c in held.columns]:
                changed[name] = _without_rows(latest, joint)
        return base.having(changed)


def has_other_classes(held: nest.Structure, given: nest.Structure) -> bool:
    """Says whether a store is to take up the given classes, as it does after a load."""
    if given is held:
        return False
    classes = given.classes()
    return classes != held.classes() and not any(map(nest.is_generated, classes))


def _without_rows(field: Field, own: Sequence[np.dtype[Any] | None]) -> Field:
    """Returns a field of no rows in these dtypes. A leaf for which None is given keeps its own."""
    pairs = zip(field.columns, own, strict=True)
    empty = (np.zeros((0, *c.shape[1:]), c.dtype if d is None else d) for c, d in pairs)
    return Field(field.structure, tuple(empty))
