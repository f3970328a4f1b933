"""Columns of text, bytes and Ragged lists, whose cells refer to immutable Python objects.

So a long value costs only its own bytes. The dtype's one field names what the column holds. A
cell is a str, a bytes, the bytes of a Ragged, or 0 where nothing was written, which reads as empty.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rltask.values import checks, nest, ragged
from rltask.values.ragged import PaddedRagged, Ragged, RaggedBatch

DTYPES = {name: np.dtype([(name, object)]) for name in ("text", "bytes", "ids", "scored_ids")}
ITEMS = {"ids": ragged.ID, "scored_ids": ragged.SCORED_ID}


def kind_of(dtype: np.dtype[Any]) -> str:
    """Returns a key of DTYPES, or "" for a numeric dtype."""
    return dtype.names[0] if dtype.names else ""


def is_bytes(value: Any) -> bool:
    """Says whether a value is bytes. A memoryview of anything but a row of them is an array."""
    if isinstance(value, memoryview):
        return value.ndim == 1 and value.format in ("B", "c")
    return isinstance(value, bytes | bytearray)


def begins_with_cell(value: Any) -> bool:
    """Says whether a value is text, bytes or a Ragged, or lists whose first item is."""
    for _ in range(nest.MAX_DEPTH):
        if not (isinstance(value, list) and value):
            break
        value = value[0]
    return isinstance(value, str | Ragged) or is_bytes(value)


def _frozen(value: Any, depth: int = 0) -> Any:
    """Returns text and bytes, alone or in lists, as Python's own str and bytes.

    NumPy would read a bytearray as numbers, and strip the NULs at the end of its own scalars.
    """
    if isinstance(value, list) and depth < nest.MAX_DEPTH:
        return [x if type(x) in (str, bytes) else _frozen(x, depth + 1) for x in value]
    if isinstance(value, str):
        return str.__str__(value)
    return bytes(memoryview(value)) if is_bytes(value) else value


def column_of(value: Any) -> NDArray[Any] | None:
    """Returns cells for a str, bytes or a Ragged, or for an array of one kind of them. Or None."""
    try:
        objects = np.array(_frozen(value), dtype=object)
    except ValueError:  # Arrays of several shapes.
        return None
    items = objects.ravel().tolist()
    held: list[Any]
    if items and all(isinstance(item, str) for item in items):
        kind, held = "text", [str.__str__(item) for item in items]
    elif items and all(map(is_bytes, items)):
        kind, held = "bytes", [item if type(item) is bytes else _frozen(item) for item in items]
    elif items and all(isinstance(item, Ragged) for item in items):
        pairs = [ragged.packed(item) for item in items]
        if any(dtype != pairs[0][1] for _, dtype in pairs):
            return None
        kind, held = "ids" if pairs[0][1] == ragged.ID else "scored_ids", [p[0] for p in pairs]
    else:
        return None
    return of_contents(held, kind).reshape(objects.shape)


def of_contents(items: list[Any], kind: str) -> NDArray[Any]:
    """Returns a flat column of cells that hold these. The inverse of `contents`."""
    column = np.zeros(len(items), DTYPES[kind])
    column[kind] = _objects(items)
    return column


def unit_of(kind: str) -> int:
    """Returns the bytes of one item of a cell: of an id, with any score, or else 1."""
    return ITEMS[kind].itemsize if kind in ITEMS else 1


def _objects(items: list[Any]) -> NDArray[Any]:
    return np.fromiter(items, object, len(items))


def contents(column: NDArray[Any]) -> list[Any]:
    """Returns every cell's str or bytes, in row-major order."""
    kind = kind_of(column.dtype)
    empty = "" if kind == "text" else b""
    return [cell or empty for cell in column[kind].ravel().tolist()]


def shown(array: Any) -> Any:
    """Returns a leaf as users see it: cells as a str, bytes or a Ragged, or an object array."""
    if not (kind := kind_of(array.dtype)):
        return array
    items = contents(np.asarray(array))
    if kind in ITEMS:
        items = [ragged.unpacked(item, ITEMS[kind]) for item in items]
    return _objects(items).reshape(array.shape)[()]


def batched(column: NDArray[Any], path: str, size: int | None) -> Any:
    """Returns cells in their form for a batch. Lists are padded to `size`, if it is given."""
    if (kind := kind_of(column.dtype)) not in ITEMS:
        return shown(column)
    lists = contents(column)
    lengths = np.fromiter(map(len, lists), np.int64, len(lists)) // ITEMS[kind].itemsize
    items = np.frombuffer(b"".join(lists), ITEMS[kind])
    if size is None:
        if len(items) >= 2**31:
            remedy = f"that batch has {len(items)} ids in {path}, too many for int32. Lower it."
            raise checks.refuse("batch_size", column.shape, remedy)
        offsets = (lengths.cumsum() - lengths).astype(np.int32).reshape(column.shape)
        return RaggedBatch(offsets, *_values_and_scores(items))
    if lengths.max(initial=0) > size:
        remedy = f"{path} has a list of {lengths.max()} ids. Raise ragged_size."
        raise checks.refuse("ragged_size", size, remedy)
    _check_jax_keeps(items["values"], path, size)
    mask = np.arange(size) < lengths.reshape(*column.shape, 1)
    padded = np.zeros(mask.shape, items.dtype)
    padded[mask] = items
    return PaddedRagged(*_values_and_scores(padded), mask.astype(np.float32))


def _values_and_scores(items: NDArray[Any]) -> tuple[Any, Any]:
    return items["values"].copy(), None if items.dtype == ragged.ID else items["scores"].copy()


def _check_jax_keeps(ids: NDArray[Any], path: str, size: int) -> None:
    """Refuses ids that JAX would wrap to 32 bits, since the padded form is made for `jit`."""
    jax = sys.modules.get("jax")
    if jax is not None and not jax.config.jax_enable_x64:
        too_large = ids[ids != ids.astype(np.int32)]
        if len(too_large):
            remedy = (
                f"{path} has the id {too_large[0]}, which JAX would cut to 32 bits. "
                "Turn on jax_enable_x64, or hash the ids into a smaller range."
            )
            raise checks.refuse("ragged_size", size, remedy)
