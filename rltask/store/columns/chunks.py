"""Chunks: one column of a block, compressed a few rows at a time so that a draw unpacks few."""

import bisect
import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from rltask.errors import InvalidFile
from rltask.system import helper
from rltask.values import joining
from rltask.values.fields import Array

MOST_ROWS = 16  # Of a chunk. Half as many shrink a third less, and are drawn a fifth sooner.
MOST_BYTES = 1 << 20  # Of a chunk of more than one row.
END, START, STOP = range(3)  # A chunk's line: the row after its last, and where its frame lies.
# The first level codes no literals, and so unpacks a fifth sooner. The second is for the chunks
# that it shrinks fewer times than this, as it does a camera's pictures.
_LEVELS, _WELL = (-1, 3), 8

Frames = Iterable[tuple[int, Any]]  # Each chunk's number of rows, and its Zstandard frame.

_threads = threading.local()  # Each one's compressors.


class MappedFile(Protocol):
    def check(self, view: Array) -> None:
        """Raises unless those of a contiguous array's bytes that lie in the file are as saved."""


def chunk_rows(row_bytes: int) -> int:
    """Returns a power of two. Chunks begin at its multiples, so a copy of a store can keep them."""
    return min(1 << (max(MOST_BYTES // row_bytes, 1).bit_length() - 1), MOST_ROWS)


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def joined(pieces: Iterable[Any]) -> Array:
    return np.frombuffer(b"".join(pieces), np.uint8)


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Returns a copy in a dtype that has the values of all the rows that a store still holds."""
    result = np.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        joining.assign(result, slice(None), values)
    return result


def compress(rows: Array) -> bytes:
    """Returns one Zstandard frame."""
    if not hasattr(_threads, "compressors"):
        import zstandard

        _threads.compressors = list(map(zstandard.ZstdCompressor, _LEVELS))
    quick, thorough = _threads.compressors
    frame: bytes = quick.compress(data := bytes_of(rows).data)
    return frame if len(frame) * _WELL <= len(data) else bytes(thorough.compress(data))


class Chunks:
    """Stands in for an array that is only read: a slice of it is a new array. It never changes.

    Args:
        data: uint8, with the frames.
        lines: int64[n, 3], one for each chunk.
        example: No rows, of the dtype that was compressed.
        dtype: That of its slices, since the column may have widened.
        file: The save of which `data` is a view, if any.
    """

    def __init__(
        self,
        data: Array,
        lines: Array,
        example: Array,
        dtype: np.dtype[Any],
        file: MappedFile | None = None,
    ) -> None:
        self.data, self.lines, self.example = data, lines, example
        self.dtype, self.file, self.has_widened = dtype, file, dtype != example.dtype
        self.row_bytes = example.itemsize * math.prod(example.shape[1:])
        self.ends: Any = lines[:, END].data  # These are quicker to index than arrays.
        self._lines: Any = lines.data
        self._bytes = data.data

    @classmethod
    def of(
        cls, example: Array, frames: Frames, keep: Callable[[Iterable[Any]], Array] = joined
    ) -> "Chunks":
        """Returns the column of some frames, whose bytes `keep` puts end to end."""
        sizes: list[tuple[int, int]] = []

        def counted() -> Iterator[Any]:
            for rows, frame in frames:
                sizes.append((rows, len(frame)))
                yield frame

        data = keep(counted())
        ends, stops = np.array(sizes, np.int64).cumsum(0).T
        lines = np.stack([ends, np.append(0, stops[:-1]), stops], 1)
        return cls(data, lines, example, example.dtype)

    def to_plain(self) -> dict[str, Any]:
        """Returns its arguments, but for the file."""
        return {name: getattr(self, name) for name in ("data", "lines", "example", "dtype")}

    def replace(self, **changes: Any) -> "Chunks":
        return Chunks(**self.to_plain() | changes, file=self.file)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.lines.nbytes

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        (reading := Reading()).add(self, start, max(start, stop))
        [own] = reading.unpacked(np.empty(reading.size, np.uint8))
        own = own.copy() if 2 * len(own) < reading.size else own  # Or it would keep the rest.
        return own.view(self.dtype).reshape(-1, *self.example.shape[1:])

    def frame(self, at: int) -> memoryview:
        frame = self._bytes[self._lines[at, START] : self._lines[at, STOP]]
        if self.file:
            self.file.check(np.asarray(frame))
        return frame

    def frame_of(self, start: int, stop: int) -> memoryview | None:
        """Returns the frame of these rows, if they are just one chunk and have not widened."""
        at = bisect.bisect_right(self.ends, start)
        is_chunk = (self.ends[at - 1] if at else 0, self.ends[at]) == (start, stop)
        return self.frame(at) if is_chunk and not self.has_widened else None


def left_out(columns: Iterable[Any]) -> tuple[Array, ...]:
    """Returns columns for the kernel, which is given no rows in place of Chunks."""
    return tuple([own.example if type(own) is Chunks else own for own in columns])


class Reading:
    """Some ranges of rows, whose chunks are unpacked together, end to end."""

    def __init__(self) -> None:
        self.size = 0  # The bytes that those take.
        self._frames: list[memoryview] = []
        self._starts: list[int] = []  # Of each, once it is unpacked.
        self._spans: list[tuple[Chunks, int, int]] = []  # Likewise of each range, with its stop.
        self._last: tuple[Chunks, int] | None = None

    def add(self, chunks: Chunks, start: int, stop: int) -> None:
        ends, size, at = chunks.ends, chunks.row_bytes, bisect.bisect_right(chunks.ends, start)
        row = ends[at - 1] if at else 0
        origin = self.size - row * size  # Where the column's first row would be.
        if self._last == (chunks, at):  # The range before has ended in the same chunk.
            origin, row, at = self._starts[-1] - row * size, ends[at], at + 1
        while row < stop:
            self._frames.append(chunks.frame(at))
            self._starts.append(origin + row * size)
            self._last, row, at = (chunks, at), ends[at], at + 1
        self.size = origin + row * size
        self._spans.append((chunks, origin + start * size, origin + stop * size))

    def unpacked(self, scratch: Array, is_shared: bool = False) -> list[Array]:
        """Returns each range's bytes, which are views of the scratch unless they have widened.

        The GIL is released for each chunk. If it `is_shared`, a second thread may take half.
        """
        import zstandard

        n, starts, done = len(self._frames), [*self._starts, self.size], list[bool]()
        shares = iter([(0, n // 2), (n // 2, n)] if is_shared else [(0, n)])

        def work() -> None:
            for a, b in shares:
                frames, target = b"".join(self._frames[a:b]), scratch[starts[a] : starts[b]]
                unpacker = zstandard.ZstdDecompressor(max_window_size=8 * MOST_BYTES)
                with contextlib.suppress(zstandard.ZstdError):
                    reader = unpacker.stream_reader(frames, read_across_frames=True)
                    done.append(reader.readinto(target) == len(target) and not reader.read(1))

        helper.share(work) if is_shared else work()
        if sum(done) < 1 + is_shared:
            raise InvalidFile("A compressed chunk of the save that was loaded is not valid.")
        return [
            bytes_of(cast(scratch[a:b].view(own.example.dtype), own.dtype))
            if own.has_widened
            else scratch[a:b]
            for own, a, b in self._spans
        ]
