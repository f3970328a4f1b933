"""Columns: the steps' values on numbered rows, held in blocks.

A row's number is never reused, so it is the step's key. A step that is held never changes, but for
lazy returns and annotations, so a reader needs no lock: a Columns keeps its rows.
"""

import bisect
import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from rltask.kernel.layout import LANE_ROWS, POSITION_NUMBER, POSITION_ROW, POSITION_STEPS
from rltask.store.columns import blocks
from rltask.store.columns.blocks import Block
from rltask.store.columns.schema import Schema
from rltask.store.columns.unchecked import Unchecked
from rltask.system import memory
from rltask.system.atomic import Call, putting
from rltask.values import joining
from rltask.values.fields import Array, Field, Fields

_LARGEST_GAP = 16 << 10  # A gap of up to so many bytes costs less than another block.

Range = tuple[int, int]  # The rows from the first up to, but not including, the second.


class Columns:
    """A schema and its blocks, in order. A method that would change those returns new Columns."""

    def __init__(
        self, schema: Schema, held: Sequence[Block] = (), unchecked: Unchecked | None = None
    ) -> None:
        self.schema = schema
        self.blocks = tuple(held)
        self._firsts = [block.first for block in held]
        self.attached: Any = None  # The handle, once it is made.
        self.unchecked = unchecked  # If any, call `check` before each gather.

    def _of(self, schema: Schema, held: Sequence[Block]) -> "Columns":
        return Columns(schema, held, self.unchecked)

    @classmethod
    def mapped(cls, schema: Schema, held: Sequence[Block]) -> "Columns":
        """Returns columns of blocks of which some may lie in files."""
        in_files = [block for block in held if block.file]
        widest = max((column.gathered_bytes for column in schema.columns), default=0)
        return cls(schema, held, Unchecked(in_files, widest) if in_files else None)

    @classmethod
    def covering(cls, schema: Schema, ranges: Sequence[Range]) -> "Columns":
        """Returns columns of zeros that hold these ranges, which must be in order."""
        merged: list[Range] = []
        lane_rows: dict[int, int] = collections.Counter()
        for start, stop in ranges:
            is_near = merged and (start - merged[-1][1]) * max(schema.row_bytes, 1) <= _LARGEST_GAP
            merged.append((merged.pop()[0] if is_near else start, stop))
            lane_rows[start // LANE_ROWS] += stop - start
        held = []
        for start, stop in merged:
            rows = blocks.rows_for(schema, lane_rows[start // LANE_ROWS])
            held += [blocks.zeros(schema, a, min(a + rows, stop)) for a in range(start, stop, rows)]
        return cls(schema, held)

    def admitting(
        self,
        incoming: Sequence[Fields],
        held_ranges: Callable[[], Iterable[Range]],
        narrowed: joining.Narrowed = None,
    ) -> tuple["Columns", Sequence[Fields]]:
        """Returns columns that take the incoming fields, and those in the form to write."""
        columns, given = self, [each["observations"] for each in incoming if "observations" in each]
        example = self.schema.fields.get("observations") or next(iter(given), None)
        if example and any(field.structure != example.structure for field in given):
            for field in given:
                example = joining.completed(example.rows(0, 0), field)
            columns = self._completed(example)
            incoming = [
                each | {"observations": joining.completed(field, example)}
                for each, field in zip(incoming, given, strict=True)
            ]
        if any("annotations" in each for each in incoming):
            columns, incoming = columns.with_all_annotations(incoming)
        schema = columns.schema.joined(
            incoming,
            lambda column: (p for r in held_ranges() for p in columns.pieces(column, *r)),
            narrowed,
        )
        return columns if schema is columns.schema else columns.recast(schema), incoming

    def check_fits(self, schema: Schema, ranges: Sequence[Range]) -> None:
        """Refuses a wider schema, such as another shard needs, that would lose a value."""
        wider = {column.name: column.dtype for column in schema.columns}
        for at, column in enumerate(self.schema.columns):
            dtype = wider.get(column.name, column.dtype)
            pieces = (piece for own in ranges for piece in self.pieces(at, *own))
            if dtype != column.dtype and not all(joining.holds(dtype, piece) for piece in pieces):
                raise joining.no_joint_dtype(column.path, column.dtype, str(dtype))

    def fitted(self, schema: Schema) -> "Columns":
        """Returns these columns under a schema that `check_fits` takes."""
        example = schema.fields.get("observations")
        return (self._completed(example) if example else self).recast(schema)

    def _completed(self, example: Field) -> "Columns":
        """Gives the held observations the absent parts and flags that the example has."""
        old = self.schema.fields.get("observations")
        if old is None or old.structure == example.structure:
            return self
        schema = self.schema.having({"observations": example})
        n, held, example = len(old.columns), [], schema.fields["observations"]
        for block in self.blocks:
            new = joining.completed(Field(old.structure, tuple(map(block.rows, range(n)))), example)
            held.append(block.with_columns(new.columns + block.columns[n:]))
        return self._of(schema, held)

    def with_all_annotations(self, incoming: Sequence[Fields]) -> tuple["Columns", list[Fields]]:
        """Gives these columns and the incoming fields each other's annotations, as zeros."""
        held, own = self.schema.fields.get("annotations"), [e.get("annotations") for e in incoming]
        example = joining.united([field.rows(0, 0) for field in [held, *own] if field])
        columns = self
        if held is None or held.structure != example.structure:
            columns = self.recast(self.schema.having({"annotations": example}))
        return columns, [
            each | {"annotations": joining.united([field, example])} if field else each
            for each, field in zip(incoming, own, strict=True)
        ]

    def with_copies(self, columns: Sequence[int]) -> "Columns":
        """Returns the same columns, of which the chosen are copies that may be changed."""
        held = [
            b.with_columns(
                [b.rows(i).copy() if i in columns else c for i, c in enumerate(b.columns)]
            )
            for b in self.blocks
        ]
        return self._of(self.schema, held)

    def recast(self, schema: Schema) -> "Columns":
        """Returns them under another schema. Only a column that widens is copied."""
        before = {column.name: i for i, column in enumerate(self.schema.columns)}
        sources = [before.get(column.name) for column in schema.columns]
        widens = any(
            i is not None and self.schema.columns[i].dtype != column.dtype
            for i, column in zip(sources, schema.columns, strict=True)
        )
        held = []
        for old in self.blocks:
            if widens:
                held.append(blocks.zeros(schema, old.first, old.end))
                for target, source in zip(held[-1].columns, sources, strict=True):
                    if source is not None:
                        with np.errstate(invalid="ignore"):  # Of rows that are no longer held.
                            joining.assign(target, slice(None), old.rows(source))
                continue
            columns = [
                np.zeros((old.end - old.first, *c.shape), c.dtype) if i is None else old.columns[i]
                for i, c in zip(sources, schema.columns, strict=True)
            ]
            held.append(old.with_columns(columns))
        return self._of(schema, held)

    def reserving(
        self, ranges: Iterable[Range], lane_rows: int, allocate: blocks.Allocate = memory.zeros
    ) -> "Columns":
        """Returns columns that have these rows, of different lanes that each hold about so many."""
        new = []
        for block, first, end in (
            part for start, stop in ranges for part in self.split(start, stop)
        ):
            if block is None:
                after = bisect.bisect_right(self._firsts, first)
                limit = min(
                    [*self._firsts[after : after + 1], (first // LANE_ROWS + 1) * LANE_ROWS]
                )
                rows = blocks.rows_for(self.schema, lane_rows)
                for row in range(first, end, rows):
                    new.append(blocks.zeros(self.schema, row, min(row + rows, limit), allocate))
        if not new:
            return self
        return self._of(self.schema, sorted([*self.blocks, *new], key=lambda block: block.first))

    def write(self, row: int, given: Fields, steps: int) -> None:
        """Writes a trajectory to reserved rows. What it lacks becomes zero."""
        for block, start, stop in self.split(row, row + steps + 1):
            assert block is not None
            done, start, stop = start - row, start - block.first, stop - block.first
            for target, column in zip(block.columns, self.schema.columns, strict=True):
                end = start
                if field := given.get(column.field):
                    rows = steps + (column.field == "observations")
                    end = start + min(stop - start, rows - done)
                    values = field.columns[column.leaf][done : done + end - start]
                    joining.assign(target, slice(start, end), values)
                if end < stop:  # Not known to be zero: a write that failed may have been here.
                    target[end:stop] = 0

    def block_at(self, row: int) -> Block | None:
        at = bisect.bisect_right(self._firsts, row) - 1
        return self.blocks[at] if at >= 0 and row < self.blocks[at].end else None

    def only(self, ranges: Sequence[Range]) -> "Columns":
        """Returns them without the blocks that none of these sorted, merged ranges touches."""

        def is_used(block: Block) -> bool:
            last = bisect.bisect_left(ranges, (block.end,)) - 1
            return last >= 0 and ranges[last][1] > block.first

        held = [block for block in self.blocks if is_used(block)]
        return self if len(held) == len(self.blocks) else self._of(self.schema, held)

    def without(self, spent: Sequence[int]) -> "Columns":
        """Returns them without the blocks that lie wholly before `spent[their lane]`."""
        held: list[Block] = []
        for lane, row in enumerate(spent):  # A lane's spent blocks are its first.
            start = bisect.bisect_left(self._firsts, lane * LANE_ROWS)
            stop = bisect.bisect_left(self._firsts, (lane + 1) * LANE_ROWS, start)
            while start < stop and self.blocks[start].end <= row:
                start += 1
            held += self.blocks[start:stop]
        return self if len(held) == len(self.blocks) else self._of(self.schema, held)

    def split(self, start: int, stop: int) -> Iterator[tuple[Block | None, int, int]]:
        """Yields the parts of a range, each with its block, or with None if it has none."""
        while start < stop:
            if (block := self.block_at(start)) is not None:
                end = min(block.end, stop)
            else:
                after = bisect.bisect_right(self._firsts, start)
                end = min([*self._firsts[after : after + 1], stop])
            yield block, start, end
            start = end

    def pieces(self, column: int, start: int, stop: int) -> Iterator[Array]:
        """Yields views of as much of a range of one column as is held."""
        for block, a, b in self.split(start, stop):
            if block is not None:
                yield block.rows(column, a, b)

    def places(self, column: int, ranges: Iterable[Range]) -> Iterator[tuple[Array | None, int]]:
        """Yields each stretch of some ranges, or None where no block has it, with its length."""
        for start, stop in ranges:
            for block, a, b in self.split(start, stop):
                yield (block.rows(column, a, b) if block else None), b - a

    def field(self, name: str, start: int, stop: int) -> Field:
        """Returns some rows of a field. Do not write to them."""
        empty, columns = self.schema.fields[name], []
        for column, nothing in zip(self.schema.spans[name], empty.columns, strict=True):
            pieces = list(self.pieces(column, start, stop)) or [nothing]
            columns.append(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
        return Field(empty.structure, tuple(columns))

    def take(self, column: int, rows: Array) -> Array:
        """Returns a column's values at row numbers of any shape. Row 0 gives zeros.

        It is for text and lists, which are never mapped.
        """
        kind = self.schema.columns[column]
        values = np.zeros((*rows.shape, *kind.shape), kind.dtype)
        flat = values.reshape(rows.size, *kind.shape)
        for block, where, offsets in self._by_block(rows.ravel()):
            flat[where] = block.columns[column][offsets]
        return values

    def putting(self, column: int, rows: Array, values: Array) -> Iterator[Call]:
        """Yields the calls that write values which the dtype holds. A row takes its last."""
        for block, where, offsets in self._by_block(rows):
            target = block.columns[column]
            yield putting(target, offsets, joining.assignable(target, values[where]))

    def check(self, positions: Array, history: int) -> None:
        """Raises unless the mapped bytes that a gather of these positions reads are as saved."""

        def read(start: int, stop: int) -> None:
            for column in range(len(self.schema.columns)):
                list(self.pieces(column, start, stop))

        if self.unchecked and self.unchecked.n_left:
            rows, before = positions[:, POSITION_ROW], positions[:, POSITION_NUMBER]
            firsts = rows - np.minimum(before, history) if history else rows
            self.unchecked.check(firsts, rows + positions[:, POSITION_STEPS], read)

    def _by_block(self, rows: Array) -> Iterator[tuple[Block, Array, Array]]:
        """Yields blocks, each with which of the rows it holds, and where. Row 0 is in none."""
        order = np.argsort(rows, kind="stable")
        bounds = np.append(np.searchsorted(rows[order], self._firsts), len(rows))
        for at in np.flatnonzero(np.diff(bounds)):
            where = order[bounds[at] : bounds[at + 1]]
            yield self.blocks[at], where, rows[where] - self.blocks[at].first

    def handle(self, kernel: ModuleType) -> Any:
        """Returns what `kernel.gather` takes."""
        if self.attached is None:
            sizes = np.array([column.gathered_bytes for column in self.schema.columns], np.int64)
            own = [block.attached or block.handle(kernel, sizes) for block in self.blocks]
            self.attached = kernel.join(sizes, tuple(own))
        return self.attached
