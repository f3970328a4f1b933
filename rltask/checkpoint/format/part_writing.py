"""Writing some steps of one epoch as a part."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from rltask.checkpoint.format import compression, parts, pickles, tables
from rltask.checkpoint.format.compression import CHUNK
from rltask.checkpoint.format.parts import Entry
from rltask.store import Columns, Pieces
from rltask.values import cells
from rltask.values.fields import Array

CELLS_AT_ONCE = 4096
CHECKED_CHUNK = 64 << 10  # What a mapped store reads in order to trust one byte.


def layout_of(columns: Columns) -> str:
    """Returns what changes if an absent part's flag renumbers the observations' leaves."""
    paths = [column.name for column in columns.schema.columns if column.field == "observations"]
    return xxhash.xxh3_64_hexdigest(ascii(paths).encode())


def seal(offset: int, checksum: str) -> bytes:
    """Returns a part's last bytes: where its description lies, and the checksum of all before."""
    return pickles.items(seal=f"{offset:016x}{checksum}") + pickle.STOP


def epoch_chunks(
    owner: str, columns: Columns, pieces: Array, runs: Array, entry: Entry, about: dict[str, Any]
) -> Iterator[Any]:
    """Yields a part's bytes, straight from the columns. Pass them through `parts.measured`.

    `about` has the epoch, and what else it takes to read the part if the manifest is lost.
    """
    body, sums = _body(owner, columns, pieces, runs, entry, about["epoch"]), list[int]()
    if entry["compression"] and columns.tier and columns.tier.compression:
        entry["frames"] = {}
    yield from body if entry["compression"] and "frames" not in entry else _summing(body, sums)
    entry["chunks"], end = None, entry["size"]
    if len(sums) > 1:
        data = np.array(sums, "<u8").tobytes()
        yield pickles.push("chunks")
        yield pickles.bytes_header(entry["size"], len(data))
        entry["chunks"] = CHECKED_CHUNK, end, entry["size"], xxhash.xxh3_64_hexdigest(data)
        yield data + pickle.SETITEM
    yield pickles.push("about")
    offset, own = entry["size"], {k: entry[k] for k in sorted(entry.keys() - {"size", "checksum"})}
    yield pickles.push(about | {"entry": own}) + pickle.SETITEM
    yield seal(offset, entry["checksum"])


def _summing(pieces: Iterable[Any], sums: list[int]) -> Iterator[Any]:
    """Passes bytes on, and lists the checksum of each chunk of them."""
    digest, room = xxhash.xxh3_64(), CHECKED_CHUNK
    for piece in pieces:
        left = memoryview(piece)
        if len(left) >= room:
            digest.update(left[:room])
            sums.append(digest.intdigest())
            digest.reset()
            left, room = left[room:], CHECKED_CHUNK
        while len(left) >= room:  # One call is quicker than those three.
            sums.append(xxhash.xxh3_64_intdigest(left[:room]))
            left = left[room:]
        digest.update(left)
        room -= len(left)
        yield piece
    sums += [digest.intdigest()] * (room < CHECKED_CHUNK)


def _body(
    owner: str, columns: Columns, pieces: Array, runs: Array, entry: Entry, epoch: int
) -> Iterator[Any]:
    """Yields a part's bytes up to the end of its columns."""

    def opening(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
        head = pickles.items(dtype=pickles.dtype_name(dtype), shape=shape)
        return pickles.push(name) + pickle.EMPTY_DICT + head + pickles.push("data")

    held = columns.held_of(tables.ranges_of(pieces))
    rows = held.n_rows
    # A last row, lazy returns and annotated extras may change meanwhile. The loader uses none of
    # those, but the bytes that are hashed must be those that are written.
    is_lazy = (pieces["flags"] & tables.FLAGS["is_lazy"]).any()
    may_change = is_lazy or "extras" in columns.schema.fields
    entry.update(trajectories=len(pieces), n_runs=len(runs), layout=layout_of(columns), columns=[])
    yield parts.signature(owner)
    yield pickles.items(version=pickles.FORMAT_VERSION, epoch=epoch)
    for name, lines in (("table", pieces), ("runs", runs)):
        data = lines.view(np.uint8).data
        yield opening(name, tables.DTYPE, (len(lines), len(lines[0])))
        yield pickles.bytes_header(entry["size"], len(data))
        entry[name] = (entry["size"], xxhash.xxh3_64_hexdigest(data))
        yield from (data, pickle.SETITEM * 2)
    yield pickles.push("columns") + pickle.EMPTY_DICT
    for index, column in enumerate(columns.schema.columns):
        if column.field == "annotations":
            continue
        arrays: Iterable[Array] = held.read(index)
        size = rows * column.row_bytes
        if column.dtype.hasobject:
            arrays, size = _packed_cells(arrays)
        chunks: Iterable[Any] = (chunk for array in arrays for chunk in chunked(array))
        yield opening(column.name, column.dtype, (rows, *column.shape))
        if "frames" in entry and columns.tier and columns.tier.compresses(column):
            yield pickle.EMPTY_LIST
            chunks = _framed(held, index, entry, len(entry["columns"]))
        elif entry["compression"]:
            yield pickle.EMPTY_LIST
            chunks = compression.compressed(chunks)
        else:
            yield pickles.bytes_header(entry["size"], size)
            chunks = map(bytes, chunks) if may_change and column.field != "observations" else chunks
        dtype = pickles.dtype_name(column.dtype)
        entry["columns"].append((column.field, column.leaf, dtype, entry["size"]))
        yield from chunks
        yield pickle.SETITEM * 2
    yield pickle.SETITEM


def _framed(held: Pieces, index: int, entry: Entry, position: int) -> Iterator[Any]:
    """Yields a column's own chunks, and then the item that says where each lies."""
    lines, end = list[int](), 0
    for rows, frame in held.frames(index):
        start, end = entry["size"] + compression.FRAME_AT, end + rows
        lines.extend((end, start, start + len(frame)))
        yield compression.appending(frame)
    data = np.array(lines, tables.DTYPE).tobytes()
    yield pickle.SETITEM + pickles.push("frames")
    yield pickles.bytes_header(entry["size"], len(data))
    entry["frames"][position] = entry["size"], len(lines) // 3
    yield data


def _packed_cells(arrays: Iterable[Array]) -> tuple[Iterator[Array], int]:
    """Returns each cell's size in bytes followed by all their bytes, and the size of that."""
    flat = [array.reshape(-1) for array in arrays]
    groups = [a[i : i + CELLS_AT_ONCE] for a in flat for i in range(0, len(a), CELLS_AT_ONCE)]
    # A last row's cell may change meanwhile, so each group is copied for both passes.
    held = [cells.contents(group) for group in groups]

    def each(convert: Callable[[bytes], Any]) -> Iterator[list[Any]]:
        for items in held:
            yield [
                convert(i.encode("utf-8", "surrogatepass") if isinstance(i, str) else i)
                for i in items
            ]

    sizes = [np.array(group, tables.DTYPE) for group in each(len)]
    data = (np.frombuffer(b"".join(group), np.uint8) for group in each(bytes))
    return itertools.chain(sizes, data), sum(own.nbytes + int(own.sum()) for own in sizes)


def chunked(array: Array) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    return (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
