"""The tape: numbered rows of every column, held in blocks of contiguous memory.

A row is written once and its number is never reused, so the number is the step's key, and
a reader needs no lock: a Tape object goes on showing the rows that it had.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rltask import fields
from rltask.fields import Array, Field, Fields
from rltask.store import memory
from rltask.store.layout import ALIGNMENT, ROW, STEPS, aligned
from rltask.store.schema import Schema

# Blocks are a fixed share of the store, which bounds both their number and the memory that
# the part-filled newest one and the part-pruned oldest one hold beyond the data.
_BLOCKS_PER_STORE = 20
_SMALLEST_BLOCK = 64 << 10
_LARGEST_BLOCK = 64 << 20
_LARGEST_GAP = 16 << 10  # A gap of up to so many bytes costs less than another block.

Range = tuple[int, int]  # The rows from the first up to, but not including, the second.


class Block(NamedTuple):
    first: int
    end: int
    columns: tuple[Array, ...]


def as_bytes(array: Array) -> Array:
    """Returns a view of a contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8)


class Tape:
    """A schema and its blocks. Whatever would change those returns another Tape."""

    def __init__(self, schema: Schema, blocks: Sequence[Block] = ()) -> None:
        self.schema = schema
        self.blocks = tuple(blocks)
        self._firsts = [block.first for block in blocks]
        self._handle: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.schema, self.blocks)

    @classmethod
    def covering(cls, schema: Schema, ranges: Sequence[Range]) -> "Tape":
        """Returns a tape of zeros that holds these ranges, which must be in order."""
        merged: list[Range] = []
        for start, stop in ranges:
            is_near = merged and (start - merged[-1][1]) * schema.row_bytes <= _LARGEST_GAP
            merged.append((merged.pop()[0] if is_near else start, stop))
        rows = _block_rows(schema, sum(stop - start for start, stop in ranges))
        blocks = [
            _new_block(schema, first, min(first + rows, stop))
            for start, stop in merged
            for first in range(start, stop, rows)
        ]
        return cls(schema, blocks)

    def appended(
        self,
        row: int,
        trajectories: Sequence[tuple[Fields, int]],
        held_rows: int,
        held_ranges: Callable[[], Iterable[Range]],
    ) -> "Tape":
        """Writes (fields, steps) pairs from `row` on, which lies beyond every held row.

        If this raises, or its result is dropped, the held rows are as they were.
        """
        schema = self.schema.joined(
            [given for given, _ in trajectories],
            lambda column: (piece for r in held_ranges() for piece in self.pieces(column, *r)),
        )
        tape = self if schema is self.schema else self._recast(schema)
        stop = row + sum(steps + 1 for _, steps in trajectories)
        end = max(row, tape.blocks[-1].end) if tape.blocks else row
        if end < stop:
            rows = _block_rows(schema, held_rows + stop - row)
            new = [_new_block(schema, first, first + rows) for first in range(end, stop, rows)]
            tape = Tape(schema, (*tape.blocks, *new))
        for given, steps in trajectories:
            tape._write(row, given, steps)
            row += steps + 1
        return tape

    def _write(self, row: int, given: Fields, steps: int) -> None:
        for block, start, stop in self._split(row, row + steps + 1):
            done = block.first + start - row
            for target, column in zip(block.columns, self.schema.columns, strict=True):
                end = start
                if field := given.get(column.field):
                    rows = steps + (column.field == "observations")
                    end = start + min(stop - start, rows - done)
                    values = field.columns[column.leaf][done : done + end - start]
                    fields.assign(target, slice(start, end), values)
                if end < stop:  # Not known to be zero: an add that failed may have been here.
                    target[end:stop] = 0

    def _recast(self, schema: Schema) -> "Tape":
        """A new field costs untouched zeros. Only a column that widens makes a copy."""
        before = {column[:2]: i for i, column in enumerate(self.schema.columns)}
        sources = [before.get(column[:2]) for column in schema.columns]
        widens = any(
            i is not None and self.schema.columns[i].dtype != column.dtype
            for i, column in zip(sources, schema.columns, strict=True)
        )
        blocks = []
        for old in self.blocks:
            columns = list(_new_block(schema, old.first, old.end, together=widens).columns)
            for target, source in enumerate(sources):
                if source is not None and widens:
                    fields.assign(columns[target], slice(None), old.columns[source])
                elif source is not None:
                    columns[target] = old.columns[source]
            blocks.append(Block(old.first, old.end, tuple(columns)))
        return Tape(schema, blocks)

    def only(self, entries: Array) -> "Tape":
        """Returns the tape without the blocks that none of these table entries touches."""
        rows, steps = entries[:, ROW], entries[:, STEPS]

        def is_used(block: Block) -> bool:
            last = bisect.bisect_left(rows, block.end) - 1
            return bool(last >= 0 and rows[last] + steps[last] >= block.first)

        blocks = [block for block in self.blocks if is_used(block)]
        return self if len(blocks) == len(self.blocks) else Tape(self.schema, blocks)

    def _split(self, start: int, stop: int) -> Iterator[tuple[Block, int, int]]:
        index = bisect.bisect_right(self._firsts, start) - 1
        while start < stop:
            block = self.blocks[index]
            yield block, start - block.first, min(stop, block.end) - block.first
            start, index = block.end, index + 1

    def pieces(self, column: int, start: int, stop: int) -> Iterator[Array]:
        """Yields views that together hold a range of one column."""
        return (block.columns[column][a:b] for block, a, b in self._split(start, stop))

    def read(self, row: int, steps: int) -> Fields:
        """Returns `steps` steps and the observation after them. Do not write to the result."""
        result = {}
        for name, span in self.schema.spans.items():
            empty = self.schema.fields[name]
            stop = row + steps + (name == "observations")
            columns = []
            for column, nothing in zip(span, empty.columns, strict=True):
                pieces = list(self.pieces(column, row, stop)) or [nothing]
                columns.append(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
            result[name] = Field(empty.structure, tuple(columns))
        return result

    def handle(self, kernel: ModuleType) -> Any:
        """Returns what `kernel.gather` takes."""
        if self._handle is None:
            self._handle = kernel.attach(
                np.array([(b.first, b.end - b.first) for b in self.blocks], np.int64),
                np.array([column.row_bytes for column in self.schema.columns], np.int64),
                tuple(as_bytes(column) for block in self.blocks for column in block.columns),
            )
        return self._handle


def _unpickled(schema: Schema, blocks: Sequence[Block]) -> Tape:
    """Unpickled arrays may be read-only, and the last block will be written to."""
    last = [b._replace(columns=tuple(c.copy() for c in b.columns)) for b in blocks[-1:]]
    return Tape(schema, [*blocks[:-1], *last])


def _block_rows(schema: Schema, store_rows: int) -> int:
    row_bytes = max(schema.row_bytes, 1)
    size = min(max(store_rows * row_bytes // _BLOCKS_PER_STORE, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    if size >= memory.HUGE_PAGE:  # Just past a whole number of them, so that all are used.
        size += ALIGNMENT * len(schema.columns) - size % memory.HUGE_PAGE
    return -(-size // row_bytes)


def _new_block(schema: Schema, first: int, end: int, together: bool = True) -> Block:
    """Returns a block of zeros, in one allocation if `together`, which gets it huge pages."""
    sizes = [(end - first) * column.row_bytes for column in schema.columns]
    shared = memory.zeros(sum(map(aligned, sizes))) if together else None
    columns, offset = [], 0
    for column, size in zip(schema.columns, sizes, strict=True):
        buffer = memory.zeros(size) if shared is None else shared[offset : offset + size]
        columns.append(np.ndarray((end - first, *column.shape), column.dtype, buffer))
        offset += aligned(size)
    return Block(first, end, tuple(columns))
