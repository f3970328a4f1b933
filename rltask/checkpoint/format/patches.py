"""Patches: the files of priorities and annotations. Each has some values, and a later one wins."""

import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import compression, metadata, parts, pickles, upgrade
from rltask.checkpoint.format.compression import CHUNK
from rltask.checkpoint.format.parts import Entry
from rltask.checkpoint.format.tables import DTYPE
from rltask.store import Frozen, Loaded, indexes_of, ranges_of, shared, united
from rltask.values.fields import Array

_PAIR = 2 * DTYPE.itemsize
_END = pickle.SETITEM + pickle.STOP

Take = Callable[[int, Array, Array], Any]  # Takes a group's fields.


class Group(NamedTuple):
    """One column's values in some ranges, end to end."""

    column: int
    ranges: Array
    values: Array


def row_bytes(example: Array) -> int:
    return example.itemsize * math.prod(example.shape[1:])


def count(ranges: Array) -> int:
    return int(np.diff(ranges).sum())


def size_of(frozen: Frozen, ranges: Sequence[Array]) -> int:
    """Returns the bytes of a patch with these ranges of each column, before any compression."""
    pairs = zip(frozen.examples, ranges, strict=True)
    return sum(row_bytes(example) * count(own) + own.nbytes for example, own in pairs)


def groups_of(frozen: Frozen, column: int, changed: Array, blank: Array) -> Iterator[Group]:
    """Yields the values in two sets of ranges, less most of the zeros in the blank ones."""
    size = max(row_bytes(frozen.examples[column]), 1)
    most = max(CHUNK // max(size, _PAIR), 1)
    for ranges in _split(changed, most):
        yield Group(column, ranges, frozen.read(column, ranges))
    for ranges in _split(blank, most):
        values, n = frozen.read(column, ranges), -(-4 * _PAIR // size)  # A gap must save a range.
        is_set = values.reshape(len(values), -1).view(np.uint8).any(axis=1)
        is_set = np.logical_or.reduceat(is_set, np.arange(0, len(values), n)).repeat(n)
        if is_set.all():
            yield Group(column, ranges, values)
        elif len(at := np.flatnonzero(is_set[: len(values)])):
            yield Group(column, ranges_of(indexes_of(ranges)[at]), values[at])
    indexes, values = frozen.kept(column)  # Last, as any of the above may be newer than the save.
    if len(indexes):
        wanted = shared(united(changed, blank), ranges_of(indexes))
        for ranges in _split(wanted, most):
            yield Group(column, ranges, values[indexes.searchsorted(indexes_of(ranges))])


def _split(ranges: Array, most: int) -> Iterator[Array]:
    """Yields the ranges in turn, so many indexes at a time."""
    ends = np.diff(ranges).cumsum()
    for start in range(0, total := count(ranges), most):
        first, last = ends.searchsorted([start + 1, stop := min(start + most, total)])
        own = ranges[first : last + 1].copy()
        own[0, 0] = own[0, 1] - (ends[first] - start)
        own[-1, 1] -= ends[last] - stop
        yield own


def chunks(owner: str, groups: Iterable[Group], entry: Entry) -> Iterator[Any]:
    """Yields a patch's bytes. Pass them through `parts.measured`."""
    import zstandard

    compressor = zstandard.ZstdCompressor()
    yield parts.signature(owner) + pickles.items(version=pickles.FORMAT_VERSION)
    yield pickles.push("groups") + pickle.EMPTY_LIST
    entry["start"], entry["bytes"] = entry["size"], 0
    for column, ranges, values in groups:
        data = np.append([column, len(ranges)], ranges).astype(DTYPE).tobytes() + values.tobytes()
        entry["bytes"] += len(data)
        data = compressor.compress(data) if entry["compression"] else data
        yield from (pickle.BINBYTES8 + len(data).to_bytes(8, "little"), data, pickle.APPEND)
    yield _END


def loaded(source: File, described: dict[str, Any] | None, name: str) -> Loaded | None:
    """Returns the priorities or the annotations that a manifest describes, to be read later."""
    if not described:
        return None
    files = [(source.beside(entry["file"]), entry) for entry in described["files"]]
    if described.get("is_whole"):
        return upgrade.whole_values(name, metadata.decode(parts.read_value(*files[0], name)))

    def read_all(examples: Sequence[Array], take: Take) -> None:
        for path, entry in files:
            read(path, entry, examples, take)

    return Loaded(described, read_all)


def read(path: File, entry: Entry, examples: Sequence[Array], take: Take) -> None:
    """Hands over each group. Only at the end is the checksum known to be right."""
    digest, most = xxhash.xxh3_64(), 3 * CHUNK + max(map(row_bytes, examples), default=0)
    with parts.opened(path, entry, is_bulk=True) as file:

        def next_bytes(size: int) -> bytes:
            if not 0 <= size <= min(most, entry["size"]):
                raise ValueError("a size in it is not valid")
            digest.update(data := file.read(size))
            return data

        unpack = compression.unpacking() if compression.checked(entry["compression"]) else None
        next_bytes(entry["start"])
        for head in itertools.takewhile(_END.__ne__, map(next_bytes, itertools.repeat(9))):
            data = next_bytes(int.from_bytes(head[1:], "little"))
            next_bytes(1)
            take(*_parsed(unpack(data, most) if unpack else data, examples))
        if digest.hexdigest() != entry["checksum"]:
            raise ValueError("its checksum is wrong")


def _parsed(data: bytes, examples: Sequence[Array]) -> Group:
    column, n = np.frombuffer(data, DTYPE, 2).tolist()
    if not (0 <= column < len(examples) and 0 < n < len(data)):
        raise ValueError("a group of it is not valid")
    edges, example = np.frombuffer(data, DTYPE, 2 * n, _PAIR), examples[column]
    ranges = edges.reshape(n, 2)
    if edges[0] < 0 or (edges[1:] < edges[:-1]).any() or count(ranges) > CHUNK:
        raise ValueError("its ranges are not in order")
    values = np.frombuffer(data, np.uint8, offset=_PAIR * (n + 1)).view(example.dtype)
    return Group(column, ranges, values.reshape(count(ranges), *example.shape[1:]))
