"""A compressed column: a pickled list of Zstandard frames, each of at most a chunk or one row."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rltask.store import tier

CHUNK = 1 << 20  # Small enough to be in the cache still when it is hashed.
MAX_RATIO = CHUNK // 16  # No frame with its opcodes is shorter than 16 bytes.
FRAME_AT = 5  # How many bytes of opcodes come before a frame.
_LEVEL = 3

checked = tier.checked_compression


def appending(frame: Any) -> bytes:
    """Returns the opcodes that append a frame to a list."""
    return b"".join([pickle.BINBYTES, len(frame).to_bytes(4, "little"), frame, pickle.APPEND])


def compressed(chunks: Iterable[Any]) -> Iterator[bytes]:
    """Yields the opcodes that append these bytes to a list. Short chunks are joined first."""
    import zstandard

    compressor, waiting = zstandard.ZstdCompressor(_LEVEL), bytearray()

    def frame() -> bytes:
        data = compressor.compress(waiting)
        waiting.clear()
        return appending(data)

    for chunk in chunks:
        if len(waiting) + len(chunk) > CHUNK:
            yield frame()
        waiting += chunk
    if waiting:
        yield frame()


def unpacking() -> Callable[[bytes, int], bytes]:
    """Returns a function that unpacks a frame of at most so many bytes, or raises ValueError."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * CHUNK)

    def unpack(frame: bytes, most: int) -> bytes:
        try:
            if not 0 < zstandard.frame_content_size(frame) <= most:
                raise ValueError("a frame of it has the wrong size")
            return decompressor.decompress(frame)
        except zstandard.ZstdError as error:
            raise ValueError(f"it cannot be decompressed ({error})") from None

    return unpack


class Unpacker:
    """Reads what `compressed` wrote. Raises ValueError for anything else."""

    def __init__(self, read: Callable[[int], bytes], row_bytes: int = 0) -> None:
        self._read, self._most, self._unpack = read, max(CHUNK, row_bytes), unpacking()
        self._left = memoryview(b"")

    def read_into(self, target: memoryview) -> None:
        while target:
            self._left = self._left or memoryview(self._next_frame())
            n = min(len(target), len(self._left))
            target[:n] = self._left[:n]
            target, self._left = target[n:], self._left[n:]

    def _next_frame(self) -> bytes:
        size = int.from_bytes((head := self._read(FRAME_AT))[1:], "little")
        if head[:1] != pickle.BINBYTES or size > 2 * self._most:
            raise ValueError("a compressed column of it is not valid")
        return self._unpack(self._read(size + 1)[:-1], self._most)
