"""Reading and writing many ranges of rows, without a Python call for each short extent."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rltask import kernel
from rltask.kernel import fallback
from rltask.store.columns import chunks
from rltask.store.columns.blocks import Block
from rltask.store.columns.chunks import Chunks
from rltask.store.columns.extents import BLOCK, FIRST, ROWS, cut
from rltask.store.columns.schema import Schema
from rltask.values.fields import Array

_LONG = 32 << 10  # A piece of so many bytes is used in place. Shorter ones are copied together, ...
_COPIED_AT_ONCE = 512 << 10  # ... about so many bytes at a time.
_FEW = 4
_UNPACKED_AT_ONCE = 16 << 20


class Pieces:
    """Some rows, end to end, as extents. Those that no block holds have a block of -1."""

    def __init__(self, schema: Schema, blocks: Sequence[Block], extents: Array) -> None:
        self.schema, self._blocks, self._extents = schema, blocks, extents
        self.n_rows = int(extents[:, ROWS].sum())
        self._groups: dict[int, Sequence[tuple[Array, int]]] = {}

    def read(self, column: int) -> Iterator[Array]:
        """Yields a column's rows, all of which must be held, as views or copies."""
        for group, rows in self._grouped(column):
            if len(group) == 1:
                [[_, _, at, offset]] = group.tolist()
                block, step = self._blocks[at], rows
                if type(block.columns[column]) is Chunks:
                    step = -(-_UNPACKED_AT_ONCE // self.schema.columns[column].row_bytes)
                for start in range(offset, offset + rows, step):
                    yield block.rows(column, start, min(start + step, offset + rows))
            else:
                yield self._copy(column, group, self._zeros(column, rows), is_stored=False)

    def frames(self, column: int) -> chunks.Frames:
        """Yields a column's rows, all of which must be held, as chunks: the same, if it has any."""
        step = chunks.chunk_rows(self.schema.columns[column].row_bytes)
        lines = cut(self._extents, step).tolist()
        for _, group in itertools.groupby(lines, lambda line: line[FIRST] // step):
            parts = [(self._blocks[at], offset, offset + rows) for _, rows, at, offset in group]
            (block, start, stop), *others = parts
            own = block.columns[column]
            if others or type(own) is not Chunks or (frame := own.frame_of(start, stop)) is None:
                # A copy, since a last row or an annotated one may change meanwhile.
                rows = np.concatenate([block.rows(column, a, b) for block, a, b in parts])
                yield len(rows), chunks.compress(rows)
            else:
                yield stop - start, frame

    def whole(self, column: int) -> Array:
        """Returns a copy of a column's rows."""
        return self.read_into(column, self._zeros(column, self.n_rows))

    def read_into(self, column: int, target: Array) -> Array:
        return self._copy(column, self._extents, target, is_stored=False)

    def write(self, column: int, values: Array) -> None:
        """Gives a column a value of its own dtype for each row."""
        self._copy(column, self._extents, np.ascontiguousarray(values), is_stored=True)

    def targets(self, column: int) -> Iterator[tuple[Array | None, int]]:
        """Yields arrays to fill with a column's rows, or None to skip some, with their lengths.

        Each is stored by the time that the next is asked for.
        """
        for group, rows in self._grouped(column):
            if len(group) == 1:
                [[_, _, at, offset]] = group.tolist()
                if block := self._blocks[at] if at >= 0 else None:
                    block.writable(column)
                yield block and block.rows(column, offset, offset + rows), rows
            else:
                yield (values := self._zeros(column, rows)), rows
                self._copy(column, group, values, is_stored=True)

    def _zeros(self, column: int, rows: int) -> Array:
        kind = self.schema.columns[column]
        return np.zeros((rows, *kind.shape), kind.dtype)

    def _copy(self, column: int, extents: Array, values: Array, is_stored: bool) -> Array:
        numbers = extents[:, BLOCK]
        lowest = int(numbers.min(initial=len(self._blocks), where=numbers >= 0))
        used = self._blocks[lowest : numbers.max(initial=-1) + 1]
        if any(block.file or type(block.columns[column]) is Chunks for block in used):
            ends = extents[:, ROWS].cumsum().tolist()
            for (_, rows, at, offset), end in zip(extents.tolist(), ends, strict=True):
                if at >= 0 and is_stored:
                    self._blocks[at].writable(column)
                    self._blocks[at].rows(column, offset, offset + rows)[:] = values[
                        end - rows : end
                    ]
                elif at >= 0:
                    values[end - rows : end] = self._blocks[at].rows(column, offset, offset + rows)
            return values
        arrays = [None] * lowest + [block.columns[column] for block in used]
        own = fallback if values.dtype.hasobject else kernel.select()
        own.transfer(arrays, extents, values, is_stored)
        return values

    def _grouped(self, column: int) -> Sequence[tuple[Array, int]]:
        """Returns the extents in groups, each with its number of rows."""
        if (row_bytes := self.schema.columns[column].row_bytes) not in self._groups:
            rows, edges = self._extents[:, ROWS], [*range(min(len(self._extents), _FEW) + 1)]
            if len(rows) > _FEW:
                sizes = rows * row_bytes
                is_long, turns = sizes >= _LONG, sizes.cumsum() // _COPIED_AT_ONCE
                is_edge = is_long[1:] | is_long[:-1] | (turns[1:] != turns[:-1])
                edges = [0, *(np.flatnonzero(is_edge) + 1).tolist(), len(rows)]
            groups = [self._extents[a:b] for a, b in itertools.pairwise(edges)]
            totals = np.add.reduceat(rows, edges[:-1]).tolist() if groups else []
            self._groups[row_bytes] = list(zip(groups, totals, strict=True))
        return self._groups[row_bytes]
