"""Columns whose blocks are the part files themselves, mapped into memory."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.checkpoint import mapped_file
from rltask.checkpoint.files.local import LocalFile
from rltask.checkpoint.format import part_reading
from rltask.checkpoint.format.part_reading import Part
from rltask.checkpoint.mapped_file import MappedFile
from rltask.store import Block, Columns, Schema
from rltask.system import memory
from rltask.system.memory import ALIGNMENT
from rltask.values.fields import Array

# Smaller parts are read, since Linux gives a process 65,530 mappings for all its needs.
MAPPED_FROM, MOST_MAPPED = 64 << 10, 48_000


class Stretch(NamedTuple):
    """Consecutive rows of one part."""

    start: int
    stop: int
    before: int  # How many of the part's rows precede them.


def can_map(part: Part) -> bool:
    is_local = isinstance(part.path, LocalFile) and sys.platform != "win32"
    return is_local and not part.entry["compression"]


def columns_of(in_order: Sequence[Part], schema: Schema) -> tuple[Columns, list[MappedFile]]:
    """Returns the columns, and the files that are mapped. It reads and checks the others."""
    sizes = [part.entry["size"] if can_map(part) else -1 for part in in_order]
    is_random, room = sum(sizes) > memory.available() // 2, MOST_MAPPED - len(mapped_file.alive)
    largest = set(np.argsort(sizes)[::-1][: max(room, 0)].tolist())
    held: list[Block] = []
    files = []
    for at, (part, own) in enumerate(zip(in_order, _stretches(in_order), strict=True)):
        if sizes[at] < MAPPED_FROM or at not in largest:
            columns = _blocks(part, own, schema, {}, None)
            part_reading.read_columns(part, columns)
        else:
            files.append(MappedFile(part.path, part.entry, is_random))
            columns = _over(files[-1], part, own, schema)
        held += columns.blocks
    return Columns.mapped(schema, sorted(held, key=lambda block: block.first)), files


def _over(file: MappedFile, part: Part, own: list[Stretch], schema: Schema) -> Columns:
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
    columns = _blocks(part, own, schema, views, file)
    for index, dtype, offset in copied:
        part_reading.read_column(_reader(file, offset), part, part.ranges, columns, index, dtype)
    return columns


def _blocks(
    part: Part, own: list[Stretch], schema: Schema, views: dict[int, Array], file: MappedFile | None
) -> Columns:
    """Returns a block for each stretch, with zeros for the columns of which there is no view."""
    rows, rest = part.rows, {i: c for i, c in enumerate(schema.columns) if i not in views}
    memory.check_room(rows * sum(column.row_bytes for column in rest.values()))
    views = views | {i: np.zeros((rows, *c.shape), c.dtype) for i, c in rest.items()}
    arrays = [views[i] for i in range(len(schema.columns))]
    held = [Block(a, b, [c[n : n + b - a] for c in arrays], file) for a, b, n in own]
    return Columns(schema, held)


def _reader(file: MappedFile, offset: int) -> part_reading.ReadInto:
    def read_into(target: Any) -> None:
        nonlocal offset
        file.check(data := file.span(offset, len(target)))
        target[:], offset = data.data, offset + len(target)

    return read_into


def _stretches(in_order: Sequence[Part]) -> list[list[Stretch]]:
    """Shares the rows out among the parts. Of two that have a row, the later one gets it."""
    ranges: list[tuple[int, Stretch]] = []
    for number, part in enumerate(in_order):
        before = 0
        for start, stop in part.ranges:
            ranges.append((number, Stretch(start, stop, before)))
            before += stop - start
    bounds = np.array([(own.start, own.stop) for _, own in ranges], np.int64).reshape(-1, 2)
    edges = np.unique(bounds)
    owners = np.full(len(edges), -1)
    for at, (first, end) in enumerate(np.searchsorted(edges, bounds).tolist()):
        owners[first:end] = at
    changes = np.flatnonzero(np.diff(owners, prepend=-1))
    starts, result = edges[changes].tolist(), [list[Stretch]() for _ in in_order]
    for at, start, stop in zip(owners[changes].tolist(), starts, starts[1:], strict=False):
        if at >= 0:
            number, own = ranges[at]
            result[number].append(Stretch(start, stop, own.before + start - own.start))
    return result
