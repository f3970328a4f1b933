"""Blocks that are the part files themselves: to draw from in place, or to copy to a tier."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.checkpoint import mapped_file
from rltask.checkpoint.files.local import LocalFile
from rltask.checkpoint.format import compression, part_reading, parts, tables
from rltask.checkpoint.format.part_reading import Part
from rltask.checkpoint.mapped_file import MappedFile
from rltask.store import Block, Chunks, Columns, Schema, Tier, chunks, extents
from rltask.system import memory
from rltask.system.mapping import Mapping
from rltask.system.memory import ALIGNMENT
from rltask.values.fields import Array, expand

# Smaller parts are read, since Linux gives a process 65,530 mappings for all its needs.
MAPPED_FROM, MOST_MAPPED = 64 << 10, 48_000


def is_local(part: Part) -> bool:
    return isinstance(part.path, LocalFile) and sys.platform != "win32"


def can_map(part: Part, tier: Tier | None) -> bool:
    """Says whether a part is on a local disk, and compressed only if the store is too."""
    return is_local(part) and (not part.entry["compression"] or bool(tier and tier.compression))


def columns_of(
    in_order: Sequence[Part], schema: Schema, tier: Tier | None
) -> tuple[Columns, list[MappedFile]]:
    """Returns the columns, and the files that are mapped. It reads and checks the others."""
    sizes = [part.entry["size"] if can_map(part, tier) else -1 for part in in_order]
    is_random, room = sum(sizes) > memory.available() // 2, MOST_MAPPED - len(mapped_file.alive)
    largest = set(np.argsort(sizes)[::-1][: max(room, 0)].tolist())
    held, files, lines = list[Block](), [], _shared_out(in_order)
    for at, (part, own) in enumerate(zip(in_order, lines, strict=True)):
        if sizes[at] >= MAPPED_FROM and at in largest:
            files.append(MappedFile(part.path, part.entry, is_random))
            held.append(_over(files[-1], part, own, schema, tier))
        elif tier:
            held.append(_over(_Checked.of(part, tier), part, own, schema, tier))
        else:
            held.append(_filled_up(part, schema, {}, None))
            part_reading.read_columns(part, Columns(schema, held[-1:], own))
        own[:, extents.BLOCK] = at
    return Columns.mapped(schema, held, extents.in_order(*lines), tier), files


def copied(in_order: Sequence[Part], schema: Schema, tier: Tier, ranges: Array) -> Columns:
    """Returns columns that have these rows in the tier's own blocks. It checks every byte."""
    size = tier.block_rows(schema, int(np.diff(ranges).sum()))
    turns = (np.cumsum([0, *(part.rows for part in in_order)]) // size).tolist()

    def made() -> Iterator[tuple[Block, Array]]:
        listed = zip(turns, in_order, _shared_out(in_order), strict=False)
        for _, group in itertools.groupby(listed, lambda each: each[0]):  # Small parts share.
            held, lines = list[Block](), []
            for _, part, own in group:
                held.append(_over(_Checked.of(part, tier), part, own, schema, tier))
                own[:, extents.BLOCK] = len(held) - 1
                lines.append(own)
            wanted = extents.within(extents.in_order(*lines), ranges)
            yield from tier.moved(schema, held, wanted, size)

    return Columns(schema, tier=tier).of_blocks(made())


class _Checked(NamedTuple):
    """All of a part's bytes, checked at once. It stands in for a MappedFile."""

    data: Array

    @classmethod
    def of(cls, part: Part, tier: Tier) -> "_Checked":
        size = part.entry["size"]
        with parts.opened(part.path, part.entry, is_bulk=True) as file:
            if size <= tier.block_bytes or not (is_local(part) or tier.directory):
                memory.check_room(size)
                data = part_reading.filled(file.readinto, memory.zeros(size))  # type: ignore[attr-defined]
            elif is_local(part):
                data = np.asarray(Mapping(file.fileno(), size))
            else:
                data = tier.keep(iter(lambda: file.read(compression.CHUNK), b""))
            parts.check_chunks([data.data], part.entry["checksum"])
        return cls(data)

    def span(self, offset: int, size: int) -> Array:
        if not 0 <= offset <= offset + size <= len(self.data):
            raise ValueError("a column of it is out of place")
        return self.data[offset : offset + size]

    def check(self, view: Array) -> None:
        pass


def _over(
    file: MappedFile | _Checked, part: Part, own: Array, schema: Schema, tier: Tier | None
) -> Block:
    """Returns a part's columns in place. Text, and any that are new or wider, are copied.

    So are those that are compressed, unless they are in chunks that the tier keeps.
    """
    views, copied, rows = dict[int, Any](), [], part.rows
    is_packed, mapped = part.entry["compression"], file if isinstance(file, MappedFile) else None
    framed = part.entry["frames"] if tier and tier.compression else None
    for position, (index, dtype, offset) in enumerate(part.columns(schema)):
        column, saved = schema.columns[index], schema.columns[index]._replace(dtype=dtype)
        if offset < 0 or (offset % ALIGNMENT and not is_packed):
            raise ValueError(f"its {column.path} is out of place")
        example = np.zeros((0, *column.shape), dtype)
        if framed and position in framed and saved.gathered_bytes:
            listed_at, count = framed[position]
            data, lines = _frames(file, listed_at, count, rows, saved.row_bytes)
            views[index] = Chunks(data, lines, example, column.dtype, mapped)
        elif dtype == column.dtype and not dtype.hasobject and not is_packed:
            own_bytes = file.span(offset, rows * column.row_bytes)
            views[index] = own_bytes.view(dtype).reshape(rows, *column.shape)
        else:
            read_into = _reader(file, offset, is_packed, saved.row_bytes)
            if tier and not dtype.hasobject:
                views[index] = tier.column(column, rows, _rows(read_into, example, column.dtype))
            else:
                copied.append((read_into, index, dtype))
    is_in_place = not is_packed or Chunks in map(type, views.values())
    block = _filled_up(part, schema, views, mapped if is_in_place else None)
    for read_into, index, dtype in copied:
        places = Columns(schema, [block], own).places_of(part.ranges)
        part_reading.read_column(read_into, part, places, index, dtype)
    block.is_cold |= bool(tier)
    return block


def _frames(
    file: MappedFile | _Checked, offset: int, count: int, rows: int, row_bytes: int
) -> tuple[Array, Array]:
    """Returns the bytes and the lines of a column's chunks."""
    file.check(listed := file.span(offset, count * 3 * tables.DTYPE.itemsize))
    lines = listed.view(tables.DTYPE).reshape(-1, 3).astype(np.int64)
    sizes, places = np.diff(lines[:, chunks.END], prepend=0), lines[:, chunks.START :].ravel()
    is_sized = (sizes > 0).all() and (sizes <= chunks.chunk_rows(row_bytes)).all()
    if not (is_sized and sizes.sum() == rows > 0 and (places[1:] > places[:-1]).all()):
        raise ValueError("its list of frames is not valid")
    start, stop = int(places[0]), int(places[-1])
    data = file.span(start, stop - start)
    lines[:, chunks.START :] -= start
    return data, lines


def _filled_up(part: Part, schema: Schema, views: dict[int, Any], file: MappedFile | None) -> Block:
    """Returns a block for a part, with zeros for the columns of which there is no view."""
    rows, rest = part.rows, {i: c for i, c in enumerate(schema.columns) if i not in views}
    memory.check_room(rows * sum(column.row_bytes for column in rest.values()))
    views = views | {i: np.zeros((rows, *c.shape), c.dtype) for i, c in rest.items()}
    return Block([views[i] for i in range(len(schema.columns))], file)


def _reader(
    file: MappedFile | _Checked, offset: int, is_packed: bool, row_bytes: int
) -> part_reading.ReadInto:
    def read(size: int) -> Any:
        nonlocal offset
        file.check(data := file.span(offset, size))
        offset += size
        return data.data

    def read_into(target: Any) -> None:
        target[:] = read(len(target))

    return compression.Unpacker(read, row_bytes).read_into if is_packed else read_into


def _rows(
    read_into: part_reading.ReadInto, example: Array, dtype: np.dtype[Any]
) -> Callable[[int, int], Array]:
    """Returns a function that reads a column's next rows."""

    def read(start: int, stop: int) -> Array:
        memory.check_room((stop - start) * dtype.itemsize * int(np.prod(example.shape[1:])))
        rows = np.empty((stop - start, *example.shape[1:]), example.dtype)
        part_reading.filled(read_into, rows)
        return rows if rows.dtype == dtype else chunks.cast(rows, dtype)

    return read


def _shared_out(in_order: Sequence[Part]) -> list[Array]:
    """Returns each part's extents, in a block 0. Of two parts with a row, the later one gets it."""
    ranges = [part.ranges for part in in_order]
    edges = np.unique(np.concatenate([np.zeros((0, 2), np.int64), *ranges]))
    is_taken, result = np.zeros(len(edges), bool), []  # For the rows from each edge to the next.
    for own in reversed(ranges):
        lowest, end = edges.searchsorted(own).T
        at = expand(lowest, end - lowest)
        rows = edges[at + 1] - edges[at]
        result.append(extents.lines(edges[at], rows, 0, rows.cumsum() - rows)[~is_taken[at]])
        is_taken[at] = True
    return result[::-1]
