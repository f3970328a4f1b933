"""How much a data set may ask for, and the refusals of one that asks for more."""

import contextlib
from collections.abc import Iterator

from rltask.errors import InvalidData, InvalidFile
from rltask.system import memory
from rltask.values.fields import Array

MOST_RATIO = 1000  # Of what a file unpacks to, to its size. Deflate reaches that on zeros alone.
ANY_RATIO_UP_TO = 32 << 20
EPISODES_PER_BYTE = 5  # Each episode takes time, however little it holds.
ANY_EPISODES_UP_TO = 10_000

_PER_CHUNK = 8192  # The bytes that HDF5 takes to read one, however small.
# The bytes that are needed beside the data, for each step, episode, and step that is being added.
_PER_STEP, _PER_EPISODE, _PER_ADDED_STEP = 16, 512, 80


def check_ratio(nbytes: int, n_chunks: int, size: int) -> None:
    if (unpacked := nbytes + _PER_CHUNK * n_chunks) > max(ANY_RATIO_UP_TO, MOST_RATIO * size):
        raise ValueError(
            f"its {size:,} bytes claim to unpack to {unpacked:,}, and the limit is {MOST_RATIO:,} "
            "times its size. If they are real, write the file again without compression"
        )


def check_episodes(count: int, size: int) -> None:
    if count > (most := ANY_EPISODES_UP_TO + EPISODES_PER_BYTE * size):
        raise InvalidData(
            f"A file of {size:,} bytes claims {count:,} episodes, and the limit for that size is "
            f"{most:,}. If they are real, write it again without compression."
        )


def check_room(nbytes: Array, steps: Array) -> None:
    """Raises MemoryError unless a store can take episodes of these sizes, one after another.

    Beside the store, the episode that is being added is held twice.
    """
    held = nbytes.sum() + _PER_STEP * steps.sum() + _PER_EPISODE * len(steps)
    memory.check_room(int(held + (2 * nbytes + _PER_ADDED_STEP * steps).max(initial=0)))


@contextlib.contextmanager
def fitting(source: object) -> Iterator[None]:
    """Reports a lack of memory by the data set's name."""
    try:
        yield
    except MemoryError as error:
        raise InvalidFile(
            f"{source} does not fit in memory: {str(error) or 'an allocation failed'}. "
            "Leave out its infos, or read a part of it."
        ) from None
