"""Part files: some trajectories of one epoch, or the metadata. Each is written once."""

import contextlib
import os
import pickle
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from rltask import fields
from rltask.checkpoint import files, manifest, pickles
from rltask.fields import Array
from rltask.store.layout import ENDING, FLAGS, NO_DIST_INPUTS, STEPS
from rltask.store.table import ranges_of
from rltask.store.tape import Tape, as_bytes

Entry = dict[str, Any]  # What the manifest says of a file.

_TABLE_DTYPE = np.dtype("<i8")
_CHUNK = 1 << 20  # Small enough to be in the cache still when it is hashed.


def signature(owner: str) -> bytes:
    """Returns the bytes that begin every part of the manifest with this file name."""
    return pickles.PART_START + pickles.items(owner=owner)


def fingerprint(path: Path, entry: Entry) -> Hashable:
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


def metadata_chunks(owner: str, encoded: Any) -> list[bytes]:
    body = pickles.items(version=pickles.FORMAT_VERSION, metadata=encoded)
    return [signature(owner), body, pickle.STOP]


def epoch_chunks(owner: str, epoch: int, tape: Tape, table: Array, entry: Entry) -> Iterator[Any]:
    """Yields a part's bytes, straight from the tape. Pass them through `measured`."""

    def blob(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Iterator[bytes]:
        yield pickles.push(name) + pickle.EMPTY_DICT
        yield pickles.items(dtype=pickles.dtype_name(dtype), shape=shape) + pickles.push("data")
        yield pickles.bytes_header(entry["size"], dtype.itemsize * int(np.prod(shape)))

    ranges = ranges_of(table)
    rows = sum(stop - start for start, stop in ranges)
    table_bytes = table.astype(_TABLE_DTYPE).tobytes()
    entry.update(trajectories=len(table), columns=[])
    yield signature(owner) + pickles.items(version=pickles.FORMAT_VERSION, epoch=epoch)
    yield from blob("table", _TABLE_DTYPE, table.shape)
    entry["table"] = (entry["size"], xxhash.xxh3_64_hexdigest(table_bytes))
    yield table_bytes + pickle.SETITEM * 2 + pickles.push("columns") + pickle.EMPTY_DICT
    for index, column in enumerate(tape.schema.columns):
        yield from blob(column.path, column.dtype, (rows, *column.shape))
        dtype = pickles.dtype_name(column.dtype)
        entry["columns"].append((column.field, column.leaf, dtype, entry["size"]))
        for start, stop in ranges:
            for piece in tape.pieces(index, start, stop):
                yield from _chunked(piece)
        yield pickle.SETITEM * 2
    yield pickle.SETITEM + pickle.STOP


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


def read_table(path: Path, entry: Entry, row_bytes: int) -> Array:
    """Returns a part's table, having checked that the file is large enough for its rows."""
    (offset, checksum), size = entry["table"], entry["trajectories"] * 32
    with _opened(path, entry) as file:
        if not 0 <= offset < offset + size <= entry["size"]:
            raise ValueError("its table lies outside it")
        file.seek(offset)
        data = file.read(size)
        if xxhash.xxh3_64_hexdigest(data) != checksum:
            raise ValueError("the checksum of its table is wrong")
        table = np.frombuffer(data, _TABLE_DTYPE).reshape(-1, 4).astype(np.int64)
        flags, rows = table[:, FLAGS], sum(table[:, STEPS].tolist()) + len(table)
        is_known = ((flags & ~NO_DIST_INPUTS) < ENDING).all()
        if table.min() < 0 or not is_known or rows * max(row_bytes, 1) > entry["size"]:
            raise ValueError("its table is not valid")
    return table


def read_columns(path: Path, entry: Entry, table: Array, tape: Tape) -> None:
    """Reads a part's rows into their places on the tape, which may have widened since."""
    ranges = ranges_of(table)
    with _opened(path, entry) as file:
        reader = _Reader(file)
        for field, leaf, name, offset in entry["columns"]:
            dtype, index = pickles.dtype_named(name), tape.schema.spans[field][leaf]
            reader.skip_to(offset)
            for start, stop in ranges:
                for piece in tape.pieces(index, start, stop):
                    saved = piece if piece.dtype == dtype else np.empty(piece.shape, dtype)
                    reader.read_into(saved)
                    if saved is not piece:
                        with np.errstate(all="ignore"):  # Damage is found by the checksum.
                            fields.assign(piece, slice(None), saved)
        reader.finish(entry)


def read_metadata(path: Path, entry: Entry) -> Any:
    """Returns the metadata, still encoded."""
    with _opened(path, entry) as file:
        data = file.read()
        if xxhash.xxh3_64_hexdigest(data) != entry["checksum"]:
            raise ValueError("its checksum is wrong")
        return pickles.loads(data)["metadata"]
