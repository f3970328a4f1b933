"""Pickles of built-in types only: written in pieces, and read without running anything."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from rltask import cells, fields
from rltask.store.layout import ALIGNMENT

FORMAT_VERSION = 3

_ALLOWED_OPCODES = frozenset(
    """PROTO FRAME STOP MARK POP NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 LONG4 BINFLOAT
    SHORT_BINUNICODE BINUNICODE BINUNICODE8 SHORT_BINBYTES BINBYTES BINBYTES8 EMPTY_LIST APPEND
    APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_DICT SETITEM SETITEMS MEMOIZE BINGET
    LONG_BINGET""".split()  # noqa: SIM905
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it imports {module}.{name}")


def loads(data: bytes) -> Any:
    """Unpickles built-in types. Raises ValueError for anything else."""
    try:
        # Besides imports, this keeps out sizes and memo indexes that would exhaust memory.
        for opcode, _, _ in pickletools.genops(data):
            if opcode.name not in _ALLOWED_OPCODES:
                raise ValueError(f"it uses the pickle opcode {opcode.name}, which is refused")
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # The unpickler documents no closed list.
        raise ValueError(f"not a pickle of built-in types: {error}") from None


def push(value: Any) -> bytes:
    """Returns the opcodes that put a plain value on the unpickler's stack."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=3)  # The last without frames, which do not splice.
    pickler.fast = True  # No memo, so equal values give equal bytes.
    pickler.dump(value)
    return stream.getvalue()[2:-1]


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
    if not name.startswith(("<", ">", "|")):
        import ml_dtypes  # noqa: F401  It comes with JAX, and teaches NumPy names like bfloat16.

    dtype = np.dtype(name)
    if not fields.is_numeric(dtype):
        raise ValueError(f"{name!r} is not a numeric dtype")
    return dtype
