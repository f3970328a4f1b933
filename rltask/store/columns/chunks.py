"""Chunks: one column of a block, compressed a few rows at a time so that a draw unpacks few."""

import bisect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from rltask.errors import InvalidFile
from rltask.values import joining
from rltask.values.fields import Array

MOST_ROWS = 16  # Of a chunk. Half as many shrink a quarter less, and unpack a third sooner.
MOST_BYTES = 1 << 20  # Of a chunk of more than one row.
END, START, STOP = range(3)  # A chunk's line: the row after its last, and where its frame lies.
_LEVEL = 3

Frames = Iterable[tuple[int, Any]]  # Each chunk's number of rows, and its Zstandard frame.

_contexts = threading.local()


class MappedFile(Protocol):
    def check(self, view: Array) -> None:
        """Raises unless those of a contiguous array's bytes that lie in the file are as saved."""


def chunk_rows(row_bytes: int) -> int:
    """Returns a power of two. Chunks begin at its multiples, so a copy of a store can keep them."""
    return min(1 << (max(MOST_BYTES // row_bytes, 1).bit_length() - 1), MOST_ROWS)


def _context() -> Any:
    """Returns this thread's. Both of its functions release the GIL."""
    if not hasattr(_contexts, "decompress"):
        import zstandard

        _contexts.error, _contexts.size_of = zstandard.ZstdError, zstandard.frame_content_size
        _contexts.compress = zstandard.ZstdCompressor(_LEVEL).compress
        _contexts.decompress = zstandard.ZstdDecompressor().decompress
    return _contexts


def compress(rows: Array) -> bytes:
    frame: bytes = _context().compress(rows.reshape(-1).view(np.uint8))
    return frame


def joined(pieces: Iterable[Any]) -> Array:
    return np.frombuffer(b"".join(pieces), np.uint8)


class Chunks:
    """Stands in for an array that is only read: a slice of it is a new array. It never changes.

    Args:
        data: uint8, with the frames.
        lines: int64[n, 3], one for each chunk.
        example: No rows, of the dtype that was compressed.
        dtype: That of its slices, since the column may have widened.
        file: The save of which `data` is a view, if any.
    """

    __slots__ = ("_ends", "_row_bytes", "data", "dtype", "example", "file", "lines")

    def __init__(
        self,
        data: Array,
        lines: Array,
        example: Array,
        dtype: np.dtype[Any],
        file: MappedFile | None = None,
    ) -> None:
        self.data, self.lines, self.example = data, lines, example
        self.dtype, self.file = dtype, file
        self._ends: Any = lines[:, END].data
        self._row_bytes = example.itemsize * int(np.prod(example.shape[1:]))

    @classmethod
    def of(
        cls, example: Array, frames: Frames, keep: Callable[[Iterable[Any]], Array] = joined
    ) -> "Chunks":
        """`keep` puts the frames end to end."""
        sizes: list[tuple[int, int]] = []

        def counted() -> Iterator[Any]:
            for rows, frame in frames:
                sizes.append((rows, len(frame)))
                yield frame

        data = keep(counted())
        ends, stops = np.array(sizes, np.int64).cumsum(0).T
        return cls(
            data, np.stack([ends, np.append(0, stops[:-1]), stops], 1), example, example.dtype
        )

    def to_plain(self) -> dict[str, Any]:
        """Returns its arguments, but for the file."""
        return {name: getattr(self, name) for name in ("data", "lines", "example", "dtype")}

    def replace(self, **changes: Any) -> "Chunks":
        return Chunks(**self.to_plain() | {"file": self.file} | changes)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.lines.nbytes

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self._ends[-1])
        size, context, at = self._row_bytes, _context(), bisect.bisect_right(self._ends, start)
        unpacked = np.empty(max(stop - start, 0) * size, np.uint8)
        left, first = unpacked.data, self._ends[at - 1] if at else 0
        while left:
            frame, end = self._frame(at), self._ends[at]
            try:
                if context.size_of(frame) != (end - first) * size:
                    raise context.error("it has the wrong size")
                own = memoryview(context.decompress(frame))[(start - first) * size :][: len(left)]
            except context.error as error:
                raise InvalidFile(f"A chunk of the loaded save is not valid ({error}).") from None
            left[: len(own)] = own
            left, start, first, at = left[len(own) :], end, end, at + 1
        values = np.ndarray(
            (len(unpacked) // size, *self.example.shape[1:]), self.example.dtype, unpacked
        )
        return values if values.dtype == self.dtype else cast(values, self.dtype)

    def frame(self, start: int, stop: int) -> Array | None:
        """Returns the frame of these rows, if they are just one chunk and have not widened."""
        at = bisect.bisect_right(self._ends, start)
        is_chunk = (self._ends[at - 1] if at else 0, self._ends[at]) == (start, stop)
        return self._frame(at) if is_chunk and self.example.dtype == self.dtype else None

    def _frame(self, at: int) -> Array:
        frame = self.data[self.lines.item(at, START) : self.lines.item(at, STOP)]
        if self.file:
            self.file.check(frame)
        return frame


def left_out(columns: Iterable[Any]) -> tuple[Array, ...]:
    """Returns columns for the kernel, which is given no rows in place of Chunks."""
    return tuple([own.example if type(own) is Chunks else own for own in columns])


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Returns a copy in a dtype that has the values of all the rows that a store still holds."""
    result = np.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        joining.assign(result, slice(None), values)
    return result
