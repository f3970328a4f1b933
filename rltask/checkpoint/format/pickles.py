"""Pickles of built-in types only, written in pieces."""

import pickle
import re
import types
from typing import Any

import numpy as np

from rltask.system.memory import ALIGNMENT
from rltask.values import cells, fields

FORMAT_VERSION = 5

_DTYPE_NAME = re.compile(r"[<>|][biufc]\d\d?|[a-z][a-z0-9_]{1,30}")


def pieces(value: Any) -> list[bytes]:
    """Returns the opcodes that put a plain value on the stack. Large bytes in it are not copied."""
    written: list[bytes] = []
    sink = types.SimpleNamespace(write=written.append)
    pickler = pickle.Pickler(sink, protocol=3)  # The last without frames, which do not splice.
    pickler.fast = True  # No memo, so equal values give equal bytes.
    pickler.dump(value)
    written[0] = written[0][2:]
    written[-1] = written[-1][:-1]
    return written


def push(value: Any) -> bytes:
    return b"".join(pieces(value))


def items(**values: Any) -> bytes:
    """Returns the opcodes that set these items in the dict on top of the stack."""
    return b"".join(push(key) + push(value) + pickle.SETITEM for key, value in values.items())


PART_START = pickle.PROTO + b"\x05" + pickle.EMPTY_DICT + items(format="rltask-part")


def bytes_header(offset: int, size: int) -> bytes:
    """Returns the opcodes, for this offset of a file, after which `size` aligned bytes follow."""
    padding = -(offset + 12) % ALIGNMENT
    discarded = pickle.SHORT_BINBYTES + bytes([padding]) + bytes(padding) + pickle.POP
    return discarded + pickle.BINBYTES8 + size.to_bytes(8, "little")


def dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        return cells.kind_of(dtype)
    return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str


def dtype_named(name: str) -> np.dtype[Any]:
    if name in cells.DTYPES:
        return cells.DTYPES[name]
    if _DTYPE_NAME.fullmatch(name):  # NumPy would parse anything else as a record's layout.
        if name[0].isalpha():
            import ml_dtypes

            dtype = np.dtype(getattr(ml_dtypes, name, object))  # Such as bfloat16, from JAX.
        else:
            dtype = np.dtype(name)
        if fields.is_numeric(dtype):
            return dtype
    raise ValueError(f"{name[:40]!r} is not a numeric dtype")
