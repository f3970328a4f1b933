"""Part files: some steps of one epoch, or a value such as the metadata. Each is written once."""

import contextlib
import os
import pickle
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from rltask import cells, fields
from rltask.checkpoint import files, manifest, pickles, tables
from rltask.fields import Array
from rltask.store.blocks import as_bytes
from rltask.store.layout import FLAGS, LAZY
from rltask.store.table import ranges_of
from rltask.store.tape import Tape

Entry = dict[str, Any]  # What the manifest says of a file.

_CHUNK = 1 << 20  # Small enough to be in the cache still when it is hashed.


def signature(owner: str) -> bytes:
    """Returns the bytes that begin every part of the manifest with this file name."""
    return pickles.PART_START + pickles.items(owner=owner)


def fingerprint(path: files.StrPath, entry: Entry) -> Hashable:
    """Returns something that changes if the file is touched."""
    status = os.stat(path)
    return entry["checksum"], status.st_size, status.st_mtime_ns


def measured(chunks: Iterable[Any], entry: Entry) -> Iterator[Any]:
    """Passes chunks on, keeping `entry["size"]` current, and then sets its checksum."""
    digest = xxhash.xxh3_64()
    entry["size"] = 0
    for chunk in chunks:
        digest.update(chunk)
        entry["size"] += len(chunk)
        yield chunk
    entry["checksum"] = digest.hexdigest()


def value_chunks(owner: str, name: str, encoded: Any) -> list[bytes]:
    body = pickles.items(version=pickles.FORMAT_VERSION, **{name: encoded})
    return [signature(owner), body, pickle.STOP]


def layout_of(tape: Tape) -> str:
    """Returns what changes if an absent part's flag renumbers the observations' leaves."""
    paths = [column.path for column in tape.schema.columns if column.field == "observations"]
    return xxhash.xxh3_64_hexdigest(ascii(paths).encode())


def epoch_chunks(
    owner: str, epoch: int, tape: Tape, pieces: Array, runs: Array, entry: Entry
) -> Iterator[Any]:
    """Yields a part's bytes, straight from the tape. Pass them through `measured`."""

    def blob(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], size: int) -> Iterator[bytes]:
        yield pickles.push(name) + pickle.EMPTY_DICT
        yield pickles.items(dtype=pickles.dtype_name(dtype), shape=shape) + pickles.push("data")
        yield pickles.bytes_header(entry["size"], size)

    ranges = ranges_of(pieces)
    rows = sum(stop - start for start, stop in ranges)
    # A last row, lazy returns and annotated extras may change meanwhile. The loader uses none of
    # those, but the bytes that are hashed must be those that are written.
    may_change = "extras" in tape.schema.fields or (pieces[:, FLAGS] & LAZY).any()
    entry.update(trajectories=len(pieces), n_runs=len(runs), layout=layout_of(tape), columns=[])
    yield signature(owner) + pickles.items(version=pickles.FORMAT_VERSION, epoch=epoch)
    for name, lines in (("table", pieces), ("runs", runs)):
        data = lines.astype(tables.DTYPE).tobytes()
        yield from blob(name, tables.DTYPE, lines.shape, len(data))
        entry[name] = (entry["size"], xxhash.xxh3_64_hexdigest(data))
        yield data + pickle.SETITEM * 2
    yield pickles.push("columns") + pickle.EMPTY_DICT
    for index, column in enumerate(tape.schema.columns):
        if column.field == "annotations":
            continue
        arrays: Iterable[Array] = (p for r in ranges for p in tape.pieces(index, *r))
        size = rows * column.row_bytes
        if column.dtype.hasobject:
            arrays = _packed_cells(arrays)
            size = sum(array.nbytes for array in arrays)
        yield from blob(column.path, column.dtype, (rows, *column.shape), size)
        dtype = pickles.dtype_name(column.dtype)
        entry["columns"].append((column.field, column.leaf, dtype, entry["size"]))
        for array in arrays:
            yield from map(bytes, _chunked(array)) if may_change else _chunked(array)
        yield pickle.SETITEM * 2
    yield pickle.SETITEM + pickle.STOP


def _packed_cells(arrays: Iterable[Array]) -> list[Array]:
    """Returns each cell's size in bytes, and then all their bytes."""
    items = [item for array in arrays for item in cells.contents(array)]
    data = [i.encode("utf-8", "surrogatepass") if isinstance(i, str) else i for i in items]
    return [np.array(list(map(len, data)), tables.DTYPE), np.frombuffer(b"".join(data), np.uint8)]


def _chunked(array: Array) -> Iterator[memoryview]:
    data = as_bytes(array).data
    return (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))


class _Reader:
    """Reads a file from start to end, hashing all of it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.digest = file, xxhash.xxh3_64()

    def skip_to(self, offset: int) -> None:
        if offset < self.file.tell():
            raise ValueError("its columns overlap")
        while left := offset - self.file.tell():
            self.read_into(np.empty(min(left, _CHUNK), np.uint8))

    def read_into(self, array: Array) -> None:
        for chunk in _chunked(array):
            if self.file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise ValueError("it ends early")
            self.digest.update(chunk)

    def read_cells(self, dtype: np.dtype[Any], shape: tuple[int, ...], file_size: int) -> Array:
        column, kind = np.zeros(shape, dtype), cells.kind_of(dtype)
        self.read_into(sizes := np.empty(column.size, tables.DTYPE))
        unit = cells.ITEMS[kind].itemsize if kind in cells.ITEMS else 1
        if sizes.min(initial=0) < 0 or sum(sizes.tolist()) > file_size or (sizes % unit).any():
            raise ValueError("the sizes of its text or lists are not valid")
        self.read_into(buffer := np.empty(sizes.sum(), np.uint8))
        data, stops = buffer.tobytes(), sizes.cumsum().tolist()
        items = [data[a:b] for a, b in zip([0, *stops], stops, strict=False)]
        # Equal values share one object, as a mission that every step repeats did when written.
        values = {
            i: i.decode("utf-8", "surrogatepass") if kind == "text" else i for i in set(items)
        }
        column[kind] = np.fromiter(map(values.get, items), object, len(items)).reshape(shape)
        return column

    def finish(self, entry: Entry) -> None:
        self.skip_to(entry["size"])
        if self.digest.hexdigest() != entry["checksum"]:
            raise ValueError("its checksum is wrong")


@contextlib.contextmanager
def _opened(path: Path, entry: Entry) -> Iterator[BinaryIO]:
    with files.reading(path) as file:
        try:
            if (size := os.fstat(file.fileno()).st_size) != entry["size"]:
                raise ValueError(f"it has {size} bytes, and was saved with {entry['size']}")
            yield file
        except ValueError as error:
            raise manifest.damaged(path, error) from None


def read_lines(path: Path, entry: Entry, name: str, count: int, width: int) -> Array:
    """Returns a part's "table" or its "runs"."""
    (offset, checksum), size = entry[name], count * width * tables.DTYPE.itemsize
    with _opened(path, entry) as file:
        if not 0 <= offset < offset + size <= entry["size"]:
            raise ValueError(f"the extent of its {name} is wrong")
        file.seek(offset)
        data = file.read(size)
        if xxhash.xxh3_64_hexdigest(data) != checksum:
            raise ValueError(f"the checksum of its {name} is wrong")
    return np.frombuffer(data, tables.DTYPE).reshape(-1, width).astype(np.int64)


def check_size(path: Path, entry: Entry, pieces: Array, row_bytes: int) -> None:
    """Refuses a table with more rows than the file has room for, before they are allocated."""
    with _opened(path, entry):
        tables.check(pieces)
        if sum(b - a for a, b in ranges_of(pieces)) * max(row_bytes, 1) > entry["size"]:
            raise ValueError("its table is not valid")


def read_columns(path: Path, entry: Entry, pieces: Array, tape: Tape) -> None:
    """Reads a part's rows into their places on the tape, which may have widened since."""
    ranges = ranges_of(pieces)
    rows = sum(stop - start for start, stop in ranges)
    with _opened(path, entry) as file:
        reader = _Reader(file)
        for field, leaf, name, offset in entry["columns"]:
            dtype, index = pickles.dtype_named(name), tape.schema.spans[field][leaf]
            column, done = tape.schema.columns[index], 0
            if cells.kind_of(dtype) != cells.kind_of(column.dtype):
                raise ValueError(f"its {column.path} is of another kind")
            reader.skip_to(offset)
            if dtype.hasobject:
                loaded = reader.read_cells(dtype, (rows, *column.shape), entry["size"])
            for target, n in tape.places(index, ranges):
                done += n
                if target is None:
                    size = n * column._replace(dtype=dtype).gathered_bytes
                    reader.skip_to(file.tell() + size)
                elif dtype.hasobject:
                    target[:] = loaded[done - n : done]
                elif target.dtype == dtype:
                    reader.read_into(target)
                else:
                    reader.read_into(narrow := np.empty(target.shape, dtype))
                    with np.errstate(all="ignore"):  # Damage is found by the checksum.
                        fields.assign(target, slice(None), narrow)
        reader.finish(entry)


def read_value(path: Path, entry: Entry, name: str) -> Any:
    """Returns a catalog, or a value such as the metadata, still encoded."""
    with _opened(path, entry) as file:
        data = file.read()
        if xxhash.xxh3_64_hexdigest(data) != entry["checksum"]:
            raise ValueError("its checksum is wrong")
        return pickles.loads(data)[name]
