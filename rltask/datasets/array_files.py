"""The named arrays of an .npz or HDF5 file, read only if the file holds them and they fit."""

import contextlib
import io
import math
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from rltask.checkpoint import File
from rltask.datasets import sizes
from rltask.errors import Error, InvalidFile, MissingExtra, MissingFile
from rltask.system import memory
from rltask.values import checks, fields, nest
from rltask.values.fields import Array

SUFFIXES = (".npz", ".h5", ".hdf5")
ZIP, HDF5 = b"PK\x03\x04", b"\x89HDF"  # How the files begin.
MOST_ENTRIES = 4096
_CHUNKS_AT_ONCE = 1024  # HDF5 takes kilobytes for each chunk of a read.
FLAT_ONLY = (
    "A file with entries for each episode, as d3rlpy 2 and robomimic write, must first be joined "
    "into one array of each. Minari's main_data.hdf5 is read where its metadata.json is beside it."
)


class Entry(NamedTuple):
    """An array that has not been read yet."""

    name: str
    dtype: np.dtype[Any]
    nbytes: int
    n_chunks: int
    read: Callable[[], Array]


def read(
    source: File, is_needed: Callable[[str], bool], with_others: bool
) -> tuple[dict[str, Array], int]:
    """Returns the needed entries, and perhaps all other numeric ones, and the file's size."""
    if not source.exists():
        raise MissingFile(f"{source} is missing. Give the path of an .npz or HDF5 file.")
    with source.reading() as file, blaming(source, "an .npz or HDF5 file of numbers"):
        is_zip, size = file.read(2) == ZIP[:2], file.seek(0, io.SEEK_END)
        with (_npz if is_zip else _hdf5)(file) as entries:
            wanted = [
                entry
                for entry in entries
                if (with_others and fields.is_numeric(entry.dtype))
                or is_needed(entry.name)
                or any(is_needed(f"{entry.name}/{part}") for part in entry.dtype.names or ())
            ]
            each = [entry.nbytes for entry in wanted]
            sizes.check_ratio(sum(each), sum(entry.n_chunks for entry in wanted), size)
            memory.check_room(sum(each) + max(each, default=0))  # A store copies at least that.
            return {entry.name: entry.read() for entry in wanted}, size


@contextlib.contextmanager
def blaming(source: object, kind: str) -> Iterator[None]:
    """Reports by the file's name whatever its reader raises: none documents a closed list."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = str(error)[:500].rstrip(".") or type(error).__name__
        raise InvalidFile(f"{source} cannot be read as {kind}: {cause}.") from error


def _check_listing(name: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"it has over {most:,} entries. {FLAT_ONLY * (most == MOST_ENTRIES)}")
    if name.count("/") >= nest.MAX_DEPTH:
        raise ValueError(f"{checks.brief(name)} is over {nest.MAX_DEPTH} levels deep. Rename it")


class _Sipped(io.RawIOBase):
    """Refuses a long read. Only a list of very many entries makes zipfile ask for one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > 1024 * MOST_ENTRIES:
            raise ValueError(f"its list of entries is too long for {MOST_ENTRIES:,} of them")
        return self._file.read(size)


@contextlib.contextmanager
def _npz(file: BinaryIO) -> Iterator[list[Entry]]:
    with zipfile.ZipFile(_Sipped(file)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        for member in members:
            _check_listing(member.filename, len(members), MOST_ENTRIES)
        yield [_npy_entry(archive, member) for member in members]


def _npy_entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    name, npy = member.filename.removesuffix(".npy"), np.lib.format
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{checks.brief(name)} is not packed as np.savez_compressed packs it")
    with archive.open(member) as opened:
        head = io.BytesIO(opened.read(1 << 14))  # The header's own length may be a lie.
    is_first = npy.read_magic(head) == (1, 0)
    shape, is_fortran, dtype = (
        npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    )(head)
    start, size = head.tell(), math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise ValueError(f"{checks.brief(name)} is pickled, and could run code. Save it as arrays")
    if start + size != member.file_size:
        raise ValueError(
            f"{checks.brief(name)} claims shape {checks.brief(shape)} of {dtype}, "
            f"but holds {member.file_size - start:,} bytes"
        )

    def read() -> Array:
        data = np.empty(size, np.uint8)
        with archive.open(member) as opened:
            opened.read(start)
            for at in range(0, size, 1 << 18):
                piece = data[at : at + (1 << 18)]
                piece.data[:] = opened.read(len(piece))
        return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")

    return Entry(name, dtype, size, 0, read)


@contextlib.contextmanager
def _hdf5(file: BinaryIO) -> Iterator[list[Entry]]:
    with open_hdf5(file, MOST_ENTRIES) as opened:
        yield [
            Entry(name, item.dtype, *cost_of(item), partial(_values_of, item))
            for name, item in datasets_of(opened, MOST_ENTRIES)
        ]


@contextlib.contextmanager
def open_hdf5(file: BinaryIO | str, most: int) -> Iterator[Any]:
    """Opens a file that has at most so many entries, none of which is a link to another file."""
    try:
        import h5py
    except ImportError:
        raise MissingExtra.of("minari", "Reading HDF5") from None
    count = 0

    def refusal_of(name: bytes, link: Any) -> ValueError | None:  # h5py's walk cannot pass one on.
        nonlocal count
        try:
            _check_listing(path := name.decode(errors="replace"), count := count + 1, most)
        except ValueError as error:
            return error
        return None if link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else _elsewhere(path)

    with h5py.File(file, "r") as opened:
        if refusal := opened.id.links.visit(refusal_of, info=True):
            raise refusal
        yield opened


def datasets_of(root: Any, most: int) -> Iterator[tuple[str, Any]]:
    """Yields the arrays in an HDF5 group, under each name that links give them."""
    import h5py

    groups, count = [("", root)], 0
    while groups:
        prefix, group = groups.pop()
        for key in group:
            _check_listing(name := prefix + key, count := count + 1, most)
            if isinstance(item := group[key], h5py.Group):
                groups.append((name + "/", item))
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                if item.external or item.is_virtual:
                    raise _elsewhere(name)
                yield name, item


def _elsewhere(name: str) -> ValueError:
    return ValueError(f"{checks.brief(name)} lies in another file. Copy its values into this one")


def cost_of(item: Any) -> tuple[int, int]:
    """Returns an HDF5 array's bytes and its number of chunks. A chunk is unpacked whole."""
    width = 64 if item.dtype.hasobject else item.dtype.itemsize
    shape, chunk = item.shape, item.chunks
    if not chunk:
        return math.prod(shape) * width, 0
    n_chunks = math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))
    return max(math.prod(shape), math.prod(chunk)) * width, n_chunks


def _values_of(item: Any) -> Array:
    import h5py

    readable = item.asstr() if h5py.check_string_dtype(item.dtype) else item
    if readable is not item or (n_chunks := cost_of(item)[1]) <= _CHUNKS_AT_ONCE:
        return np.asarray(readable[()])
    values = np.empty(item.shape, item.dtype)
    rows = item.chunks[0] * max(len(item) * _CHUNKS_AT_ONCE // (n_chunks * item.chunks[0]), 1)
    for at in range(0, len(values), rows):
        item.read_direct(values, *[np.s_[at : at + rows]] * 2)
    return values
