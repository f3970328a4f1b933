"""The tier: where a store with `compression` or a `directory` keeps the rows that it has finished.

Steps are written to small hot blocks, as in any store. From there they move to cold blocks, to
which no writer adds. Those have their wide columns in chunks, or lie in scratch files, or both.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.errors import DiskError
from rltask.kernel.layout import LANE_ROWS
from rltask.store.columns import blocks, chunks, extents
from rltask.store.columns.blocks import Block
from rltask.store.columns.chunks import Chunks, bytes_of
from rltask.store.columns.extents import ROWS
from rltask.store.columns.pieces import Pieces
from rltask.store.columns.schema import Column, Schema
from rltask.system import mapping
from rltask.system.memory import aligned
from rltask.values import checks
from rltask.values.fields import Array

WIDE = 256  # A column is compressed from so many bytes a row on, ...
_PAYS = 1.5  # ... in the blocks where it shrinks so many times.
HOT_BYTES = 2 << 20  # About so many are written before they move, and 8 times that to a file.
_USUAL_BLOCKS = 1024  # A store that would have more has larger ones: each file takes a mapping.


class Tier(NamedTuple):
    """A store's `compression` and `directory`. One with neither has None for a tier."""

    compression: str | None = None
    directory: str | None = None

    def compresses(self, column: Column) -> bool:
        is_wide = column.gathered_bytes >= WIDE and column.field != "annotations"
        return bool(self.compression) and is_wide

    def files(self, column: Column) -> bool:
        """Says whether a column goes to the directory. Text and annotations stay in memory."""
        return bool(self.directory and column.gathered_bytes) and column.field != "annotations"

    @property
    def block_bytes(self) -> int:
        return HOT_BYTES * (8 if self.directory else 1)

    def block_rows(self, schema: Schema, n_rows: int) -> int:
        """Returns about how many rows a block has, in a store of so many."""
        return max(blocks.rows_in(schema, self.block_bytes), n_rows // _USUAL_BLOCKS)

    def keep(self, pieces: Iterable[Any]) -> Array:
        """Returns some bytes end to end: in a scratch file if it has a directory, or in memory."""
        if not self.directory:
            return chunks.joined(pieces)
        try:
            return mapping.scratch(self.directory, pieces)
        except OSError as error:
            raise DiskError(
                error.errno,
                f"Cannot put steps in directory={self.directory!r}: {error.strerror or error}. "
                "The store has lost nothing. Free some space there, or remove an epoch, and try "
                "again.",
            ) from error

    def column(self, column: Column, rows: int, read: Callable[[int, int], Array]) -> Any:
        """Returns a cold column of any size. It calls `read(start, stop)` for all rows in turn."""
        size, example = column.row_bytes, np.zeros((0, *column.shape), column.dtype)
        is_compressed = self.compresses(column)
        is_filed = self.files(column) and rows * size > self.block_bytes
        if not is_compressed and not is_filed:
            return read(0, rows)
        step = chunks.chunk_rows(size) if is_compressed else max(chunks.MOST_BYTES // size, 1)
        parts = (read(at, min(at + step, rows)) for at in range(0, rows, step))
        if is_compressed:
            keep = self.keep if is_filed else chunks.joined
            return Chunks.of(example, ((len(own), chunks.compress(own)) for own in parts), keep)
        return self.keep(map(bytes_of, parts)).view(column.dtype).reshape(rows, *column.shape)

    def block(self, schema: Schema, columns: Sequence[Any], file: Any = None) -> Block:
        """Returns a cold block. Those of its numbers that are in memory go to one scratch file."""
        columns = list(columns)
        arrays = {
            at: array
            for at, (own, column) in enumerate(zip(columns, schema.columns, strict=True))
            if self.files(column)
            if not mapping.is_mapped(array := own.data if type(own) is Chunks else own)
        }
        if arrays:
            padded = ((bytes_of(a), bytes(aligned(a.nbytes) - a.nbytes)) for a in arrays.values())
            data, offset = self.keep(piece for pair in padded for piece in pair), 0
            for at, array in arrays.items():
                view, own = np.ndarray(array.shape, array.dtype, data, offset), columns[at]
                columns[at] = own.replace(data=view) if type(own) is Chunks else view
                offset += aligned(array.nbytes)
        return Block(columns, file, is_cold=True)

    def recast(self, old: Block, schema: Schema, sources: Sequence[int | None]) -> Block:
        """Returns a cold block under another schema, given where each column was, if anywhere."""
        columns = []
        for at, column in zip(sources, schema.columns, strict=True):

            def read(a: int, b: int, at: int | None = at, column: Column = column) -> Array:
                if at is None:
                    return np.zeros((b - a, *column.shape), column.dtype)
                return chunks.cast(old.rows(at, a, b), column.dtype)

            own = None if at is None else old.columns[at]
            if own is None or (own.dtype != column.dtype and type(own) is not Chunks):
                own = self.column(column, old.size, read)
            columns.append(own if own.dtype == column.dtype else own.replace(dtype=column.dtype))
        return self.block(schema, columns, old.file)

    def moved(
        self, schema: Schema, held: Sequence[Block], lines: Array, block_rows: int
    ) -> Iterator[tuple[Block, Array]]:
        """Yields cold blocks with the rows of some extents, each with its own extents."""
        for ranges in stretches(extents.ranges_of(lines), block_rows):
            pieces = Pieces(schema, held, extents.within(lines, ranges))
            columns = [self._copy(pieces, at) for at in range(len(schema.columns))]
            yield self.block(schema, columns), extents.end_to_end(ranges)

    def _copy(self, pieces: Pieces, at: int) -> Any:
        if self.compresses(column := pieces.schema.columns[at]):
            made = Chunks.of(np.zeros((0, *column.shape), column.dtype), pieces.frames(at))
            if made.nbytes * _PAYS <= pieces.n_rows * column.row_bytes:
                return made
        return pieces.whole(at)


Choice = Callable[[object], Tier | None]  # Gives a load's tier, from the saved compression.


def stretches(ranges: Array, size: int) -> list[Array]:
    """Cuts ranges into groups of about so many rows, the earlier rows of every lane first.

    Eviction then empties the groups' blocks one after another.
    """
    total = int(np.diff(ranges).sum())
    if total < 2 * size:
        return [ranges] * bool(total)
    share = size // len(np.unique(ranges[:, 0] // LANE_ROWS))
    step = max(share // chunks.MOST_ROWS, 1) * chunks.MOST_ROWS
    lines = extents.cut(extents.end_to_end(ranges), step)
    lanes = lines[:, 0] // LANE_ROWS
    lines = lines[(np.arange(len(lanes)) - lanes.searchsorted(lanes)).argsort(kind="stable")]
    turns = (lines[:, ROWS].cumsum() - 1) // -(-total // (total // size))
    return list(map(extents.ranges_of, np.split(lines, np.flatnonzero(np.diff(turns)) + 1)))


def checked_compression(compression: object) -> str | None:
    if compression is not None and not (isinstance(compression, str) and compression == "zstd"):
        raise checks.refuse("compression", compression, "it must be 'zstd' or None.")
    return None if compression is None else "zstd"


def checked(compression: object = None, directory: object = None) -> Tier | None:
    """Returns the tier that a user's options make, once a file could be written there."""
    tier = Tier(checked_compression(compression), _checked_directory(directory))
    return tier if any(tier) else None


def for_load(compression: object = None, directory: object = None) -> Choice:
    """Returns the choice of a load. A `compression` of None is the saved one, and False is none."""
    given = checked(None if compression is False else compression, directory)

    def choice(saved: object) -> Tier | None:
        if compression is not None or saved is None:
            return given
        return Tier(checked_compression(saved), given and given.directory)

    return choice


def _checked_directory(given: object) -> str | None:
    if given is None:
        return None
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path or ":/" in path:
        raise checks.refuse("directory", given, "it must be the path of a folder on a local disk.")
    if sys.platform == "win32":
        raise checks.refuse("directory", given, "Windows is not supported. Use compression.")
    try:
        mapping.scratch(path := os.path.abspath(os.path.expanduser(path)), [b"0"])
    except OSError as error:
        remedy = f"no file can be written there ({error.strerror or error}). Choose another."
        raise checks.refuse("directory", given, remedy) from None
    return path
