"""Columns whose blocks are the part files themselves, mapped into memory."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.checkpoint import mapped_file
from rltask.checkpoint.files.local import LocalFile
from rltask.checkpoint.format import part_reading
from rltask.checkpoint.format.part_reading import Part
from rltask.checkpoint.mapped_file import MappedFile
from rltask.store import Block, Columns, Schema, extents
from rltask.system import memory
from rltask.system.memory import ALIGNMENT
from rltask.values.fields import Array, expand

# Smaller parts are read, since Linux gives a process 65,530 mappings for all its needs.
MAPPED_FROM, MOST_MAPPED = 64 << 10, 48_000


def can_map(part: Part) -> bool:
    is_local = isinstance(part.path, LocalFile) and sys.platform != "win32"
    return is_local and not part.entry["compression"]


def columns_of(in_order: Sequence[Part], schema: Schema) -> tuple[Columns, list[MappedFile]]:
    """Returns the columns, and the files that are mapped. It reads and checks the others."""
    sizes = [part.entry["size"] if can_map(part) else -1 for part in in_order]
    is_random, room = sum(sizes) > memory.available() // 2, MOST_MAPPED - len(mapped_file.alive)
    largest = set(np.argsort(sizes)[::-1][: max(room, 0)].tolist())
    held, files, lines = list[Block](), [], _shared_out(in_order)
    for at, (part, own) in enumerate(zip(in_order, lines, strict=True)):
        if sizes[at] < MAPPED_FROM or at not in largest:
            columns = _in_one_block(part, own, schema, {}, None)
            part_reading.read_columns(part, columns)
        else:
            files.append(MappedFile(part.path, part.entry, is_random))
            columns = _over(files[-1], part, own, schema)
        held += columns.blocks
        own[:, extents.BLOCK] = at
    return Columns.mapped(schema, held, extents.in_order(*lines)), files


def _over(file: MappedFile, part: Part, own: Array, schema: Schema) -> Columns:
    """Returns a part's columns in place. Text, and any that are new or wider, take memory."""
    views, copied, rows = {}, [], part.rows
    for index, dtype, offset in part.columns(schema):
        column = schema.columns[index]
        if offset < 0 or offset % ALIGNMENT:
            raise ValueError(f"its {column.path} is out of place")
        if dtype == column.dtype and not dtype.hasobject:
            own_bytes = file.span(offset, rows * column.row_bytes)
            views[index] = own_bytes.view(dtype).reshape(rows, *column.shape)
        else:
            copied.append((index, dtype, offset))
    columns = _in_one_block(part, own, schema, views, file)
    for index, dtype, offset in copied:
        places = columns.places_of(part.ranges)
        part_reading.read_column(_reader(file, offset), part, places, index, dtype)
    return columns


def _in_one_block(
    part: Part, own: Array, schema: Schema, views: dict[int, Array], file: MappedFile | None
) -> Columns:
    """Returns a part's own extents, with zeros for the columns of which there is no view."""
    rows, rest = part.rows, {i: c for i, c in enumerate(schema.columns) if i not in views}
    memory.check_room(rows * sum(column.row_bytes for column in rest.values()))
    views = views | {i: np.zeros((rows, *c.shape), c.dtype) for i, c in rest.items()}
    return Columns(schema, [Block([views[i] for i in range(len(schema.columns))], file)], own)


def _reader(file: MappedFile, offset: int) -> part_reading.ReadInto:
    def read_into(target: Any) -> None:
        nonlocal offset
        file.check(data := file.span(offset, len(target)))
        target[:], offset = data.data, offset + len(target)

    return read_into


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
