"""Reading a part of an epoch. Every size is checked before anything of that size is allocated."""

import functools
import io
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import (
    compression,
    manifest,
    parts,
    pickles,
    tables,
    unpickling,
    upgrade,
)
from rltask.checkpoint.format.compression import CHUNK
from rltask.checkpoint.format.part_writing import CELLS_AT_ONCE, chunked, seal
from rltask.checkpoint.format.parts import Entry
from rltask.store import Columns, Pieces, Schema
from rltask.system import memory
from rltask.values import cells, joining
from rltask.values.fields import Array

ReadInto = Callable[[memoryview], None]


class Part(NamedTuple):
    """One file of an epoch's steps, with its tables."""

    path: File
    entry: Entry
    epoch: int
    pieces: Array
    runs: Array

    @property
    def ranges(self) -> Array:
        return tables.ranges_of(self.pieces)

    @property
    def rows(self) -> int:
        return int(np.diff(self.ranges).sum())

    @property
    def room(self) -> int:
        """The most bytes that its columns can hold."""
        is_packed = compression.checked(self.entry["compression"])
        return int(self.entry["size"] * (compression.MAX_RATIO if is_packed else 1))

    def columns(self, schema: Schema) -> Iterator[tuple[int, np.dtype[Any], int]]:
        """Yields the number in the schema, dtype and offset of each column that it has."""
        for field, leaf, name, offset in self.entry["columns"]:
            dtype, index = pickles.dtype_named(name), schema.spans[field][leaf]
            if cells.kind_of(dtype) != cells.kind_of(schema.columns[index].dtype):
                raise ValueError(f"its {schema.columns[index].path} is of another kind")
            yield index, dtype, offset

    def check_size(self, schema: Schema) -> None:
        """Refuses a table with more rows than the file has room for."""
        own = (schema.columns[i]._replace(dtype=dtype) for i, dtype, _ in self.columns(schema))
        try:
            tables.check(self.pieces)
            if self.rows * max(sum(column.row_bytes for column in own), 1) > self.room:
                raise ValueError("its table is not valid")
        except ValueError as error:
            raise manifest.damaged(self.path, error) from None


def parts_of(source: File, epochs: list[Entry]) -> list[Part]:
    """Reads the tables of each part of some epochs."""
    return [
        read_tables(source.beside(e["file"]), e, own["id"]) for own in epochs for e in own["parts"]
    ]


def read_tables(path: File, entry: Entry, epoch: int) -> Part:
    with parts.opened(path, entry) as file:
        pieces, runs = upgrade.tables(entry, functools.partial(_read_lines, file, entry))
    return Part(path, entry, epoch, pieces, runs)


def _read_lines(
    file: BinaryIO, entry: Entry, name: str, count: int, record: np.dtype[Any]
) -> Array:
    (offset, checksum), size = entry[name], int(count) * record.itemsize
    if not 0 <= offset < offset + size <= entry["size"]:
        raise ValueError(f"the extent of its {name} is wrong")
    file.seek(offset)
    if xxhash.xxh3_64_hexdigest(data := file.read(size)) != checksum:
        raise ValueError(f"the checksum of its {name} is wrong")
    return np.frombuffer(data, record)


class _Reader:
    """Reads a file from start to end, hashing all of it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.digest = file, xxhash.xxh3_64()

    def read_into(self, target: memoryview) -> None:
        if self.file.readinto(target) != len(target):  # type: ignore[attr-defined]
            raise ValueError("it ends early")
        self.digest.update(target)

    def read(self, size: int) -> bytes:
        self.read_into(target := memoryview(bytearray(size)))
        return bytes(target)

    def skip_to(self, offset: int) -> None:
        if offset < self.file.tell():
            raise ValueError("its columns overlap")
        _skip(self.read_into, offset - self.file.tell())


def _skip(read_into: ReadInto, size: int) -> None:
    scratch = np.empty(min(size, CHUNK), np.uint8).data
    for done in range(0, size, CHUNK):
        read_into(scratch[: size - done])


def filled(read_into: ReadInto, array: Array) -> Array:
    for chunk in chunked(array):
        read_into(chunk)
    return array


def read_columns(part: Part, columns: Columns) -> None:
    """Reads a part's rows into such places as the columns have for them, and checks every byte."""
    with parts.opened(part.path, part.entry, is_bulk=True) as file:
        reader, places = _Reader(file), columns.places_of(part.ranges)
        for index, dtype, offset in part.columns(columns.schema):
            reader.skip_to(offset)
            is_packed = part.entry["compression"]
            size = columns.schema.columns[index]._replace(dtype=dtype).row_bytes
            source = compression.Unpacker(reader.read, size) if is_packed else reader
            read_column(source.read_into, part, places, index, dtype)
        reader.skip_to(part.entry["size"])
        if reader.digest.hexdigest() != part.entry["checksum"]:
            raise ValueError("its checksum is wrong")


def read_column(
    read_into: ReadInto, part: Part, places: Pieces, index: int, dtype: np.dtype[Any]
) -> None:
    """Reads one column of a part into the store's, which may have widened since."""
    column, done = places.schema.columns[index], 0
    if dtype.hasobject:
        loaded = _read_cells(read_into, dtype, (places.n_rows, *column.shape), part.room)
    for target, n in places.targets(index):
        done += n
        if target is None:
            _skip(read_into, n * column._replace(dtype=dtype).gathered_bytes)
        elif dtype.hasobject:
            target[:] = loaded[done - n : done]
        elif target.dtype == dtype:
            filled(read_into, target)
        else:
            narrow = filled(read_into, np.empty(target.shape, dtype))
            with np.errstate(all="ignore"):  # Damage is found by the checksum.
                joining.assign(target, slice(None), narrow)


def _read_cells(read_into: ReadInto, dtype: np.dtype[Any], shape: Any, room: int) -> Array:
    column, kind = np.zeros(shape, dtype), cells.kind_of(dtype)
    sizes = filled(read_into, np.empty(column.size, tables.DTYPE))
    unit = cells.unit_of(kind)
    if sizes.min(initial=0) < 0 or sizes.sum(dtype=float) > room or (sizes % unit).any():
        raise ValueError("the sizes of its text or lists are not valid")
    for start in range(0, len(sizes), CELLS_AT_ONCE):
        stops = sizes[start : start + CELLS_AT_ONCE].cumsum().tolist()
        memory.check_room(3 * stops[-1])
        data = filled(read_into, np.empty(stops[-1], np.uint8)).tobytes()
        items = [data[a:b] for a, b in zip([0, *stops], stops, strict=False)]
        # Equal values share one object, as a mission that every step repeats did when written.
        values = {
            i: i.decode("utf-8", "surrogatepass") if kind == "text" else i for i in set(items)
        }
        shared = cells.of_contents([values[item] for item in items], kind)
        column.reshape(-1)[start : start + len(items)] = shared
    return column


def read_about(path: File) -> dict[str, Any]:
    """Returns what a part says of itself, once all of it is checked."""
    n, digest = len(seal(0, "0" * 16)), xxhash.xxh3_64()
    with parts.reading(path, is_bulk=True) as file:
        try:
            file.seek(0, io.SEEK_END)
            file.seek(end := max(file.tell() - n, 0))
            if not re.fullmatch(rb"[0-9a-f]{16}", digits := (last := file.read(n))[-34:-18]):
                raise ValueError(
                    "it has no seal, so it is cut short, or too old to describe itself"
                )
            file.seek(0)
            for at in range(0, end, CHUNK):
                digest.update(file.read(min(CHUNK, end - at)))
            if last != seal(offset := int(digits, 16), digest.hexdigest()):
                raise ValueError("its checksum is wrong")
            if not 0 <= end - offset <= manifest.MAX_BYTES:
                raise ValueError("its description is out of place")
            file.seek(offset)
            about: dict[str, Any] = unpickling.loads(file.read(end - offset)[:-1] + pickle.STOP)
        except ValueError as error:
            raise manifest.damaged(path, error) from None
    digest.update(last)
    measured = {"size": end + n, "checksum": digest.hexdigest(), "file": path.name}
    return upgrade.about(about | {"entry": about["entry"] | measured})
