"""Files that are mapped into memory, and nameless scratch files."""

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Or no file could exceed the memory.


class Mapping:
    """A file's bytes, for NumPy. They stay mapped while anything refers to it.

    Writes go to private copies of its pages, so neither the file nor a forked process sees them.
    Python's mmap would keep a descriptor open for each file, and run out at a thousand of them.
    """

    def __init__(self, descriptor: int, size: int, is_random: bool = False) -> None:
        libc, length = _libc(), ctypes.c_size_t(size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
        at = ctypes.c_void_p(libc.mmap(None, length, access, flags, descriptor, ctypes.c_int64()))
        if at.value in (None, ctypes.c_void_p(-1).value):
            raise OSError(ctypes.get_errno(), f"mmap failed: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, libc.munmap, at, length).atexit = False
        if is_random:  # Reading ahead would only push other rows out of memory.
            libc.madvise(at, length, mmap.MADV_RANDOM)
        self.start = int(at.value or 0)
        data = self.start, False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


def is_mapped(array: Any) -> bool:
    """Says whether an array is a view of a Mapping."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, Mapping)


def scratch(directory: str, pieces: Iterable[Any]) -> NDArray[np.uint8]:
    """Writes some bytes to a file that only its owner may read, and returns them mapped.

    The file has no name, so it goes with its mapping, however the process ends. All of it is
    written before it is mapped, so a full disk is an OSError here, and never a SIGBUS later.
    """
    os.makedirs(directory, 0o700, exist_ok=True)  # It looks empty, so it may have been tidied away.
    with tempfile.TemporaryFile(dir=directory, prefix="rltask-") as file:
        file.writelines(pieces)
        file.flush()
        return np.asarray(Mapping(file.fileno(), file.tell()))
