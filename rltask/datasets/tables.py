"""The columns of a dict, a pandas DataFrame or an Arrow table, as nests of NumPy arrays.

Neither package is imported: each is known by its methods. What is null in every row is None.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.values import checks, fields, nest
from rltask.values.fields import Array

_SAVED_INDEX = "__index_level_0__"  # A DataFrame's, in Arrow and Parquet.


def opened(table: Any) -> tuple[dict[Any, Any], Array | None]:
    """Returns the columns by name, unread, and a DataFrame's index if that numbers its rows."""
    index = None
    if isinstance(table, Mapping):
        names = list(table)
    elif hasattr(type(table), "iloc") and table.ndim == 2:
        names, index = list(table.columns), table.index
    elif hasattr(type(table), "column_names"):
        names = list(table.column_names)
    else:
        remedy = "it must be a dict of columns, a pandas DataFrame or an Arrow table."
        raise checks.refuse("columns", table, f"{remedy} Read a file or rows into one first.")
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InvalidData(f"Several columns are named {checks.brief(twice[0])}. Rename them.")
    columns = {name: table[name] for name in names}
    index = np.asarray(columns.pop(_SAVED_INDEX, index))
    return columns, index if index.dtype.kind in "iu" else None


def read(column: Any, path: str, depth: int = 0) -> Any:
    """Returns arrays of numbers or of cells, with a row for each of the column's."""
    if depth == nest.MAX_DEPTH:
        raise InvalidData(f"{checks.brief(path)} is nested over {depth} deep. Flatten it.")
    if column is None:
        return None
    if nest.is_nest(column) and type(column) is not tuple:
        structure, _ = nest.flatten(column, path)
        if structure.kind == "dict":
            return {key: read(part, f"{path}/{key}", depth + 1) for key, part in column.items()}
        parts = [read(getattr(column, key), f"{path}/{key}", depth + 1) for key in structure.keys]
        return structure.make(*parts)
    if hasattr(type(column), "iloc") and column.ndim == 1:
        if hasattr(column.dtype, "pyarrow_dtype"):
            return read(column.array.__arrow_array__(), path, depth)
        if column.dtype.kind != "f" and _is_null(path, column.isna()):
            return None
        column = np.asarray(column.dt.tz_convert(None) if hasattr(column.dtype, "tz") else column)
    if hasattr(type(column), "null_count") and hasattr(column, "type"):
        return _of_arrow(getattr(column, "chunks", [column]), path)
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        if _is_null(path, np.isnat(column)):
            return None
        if (
            (exact := column.astype(f"{column.dtype.kind}8[ns]")).astype(column.dtype) == column
        ).all():
            return exact.view(np.int64)
    if isinstance(column, np.ndarray) and column.dtype == object:
        column = column.tolist()
    if isinstance(column, list | tuple) and column:
        return _of_rows(list(column), path, depth)
    return fields.as_leaf(column, path)


def _of_rows(rows: list[Any], path: str, depth: int) -> Any:
    """Takes a Python object for each row."""
    types = set(map(type, rows))
    if type(None) in types and _is_null(path, [row is None for row in rows]):
        return None
    if all(issubclass(own, Mapping) for own in types):
        keys = dict.fromkeys(itertools.chain.from_iterable(rows))
        return {k: read([row.get(k) for row in rows], f"{path}/{k}", depth + 1) for k in keys}
    if types <= {list, tuple, np.ndarray} and getattr(rows[0], "ndim", 1) > 0:
        checks.listed_size(path, rows)
        shape = _shape(path, np.fromiter(map(len, rows), int, len(rows)))
        if getattr(rows[0], "dtype", object) == object:  # noqa: E721
            items = list(itertools.chain.from_iterable(rows))
            return _reshaped(read(items, f"{path}[]", depth + 1), shape)
    return fields.as_leaf(rows, path)


def _of_arrow(chunks: Sequence[Any], path: str) -> Any:
    """Takes a column's chunks, which together may be too large for one of Arrow's arrays."""
    if not (chunks := [chunk for chunk in chunks if len(chunk)]):
        return np.zeros(0)
    first = chunks[0]
    if hasattr(first, "dictionary_decode"):
        return _of_arrow([chunk.dictionary_decode() for chunk in chunks], path)
    is_float = str(first.type) in ("halffloat", "float", "double")  # Its nulls are NaN.
    if not is_float and _is_null(path, _joined([chunk.is_null() for chunk in chunks])):
        return None
    if hasattr(first, "to_numpy_ndarray"):  # A tensor.
        return np.concatenate([chunk.to_numpy_ndarray() for chunk in chunks])
    if hasattr(first, "storage"):  # Another extension type, such as Hugging Face's Array2D.
        return _of_arrow([chunk.storage for chunk in chunks], path)
    if str(first.type).startswith("struct"):
        parts = zip(first.type, zip(*(c.flatten() for c in chunks), strict=True), strict=True)
        return {field.name: _of_arrow(own, f"{path}/{field.name}") for field, own in parts}
    if hasattr(first, "value_lengths") and not hasattr(first, "keys"):  # A list, and not a map.
        shape = _shape(path, _joined([chunk.value_lengths() for chunk in chunks]))
        return _reshaped(_of_arrow([chunk.flatten() for chunk in chunks], f"{path}[]"), shape)
    return read(_joined(chunks), path)


def _joined(chunks: Sequence[Any]) -> Array:
    arrays: list[Array] = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


def _place(path: str, at: object) -> str:
    """Names a row, or in a path with [] an item of the lists, which are counted end to end."""
    return f"{'item' if '[]' in path else 'row'} {at}"


def _is_null(path: str, nulls: Any) -> bool:
    """Says whether all values are null, and refuses a column in which only some are."""
    if (nulls := np.asarray(nulls)).any() and not nulls.all():
        raise InvalidData(
            f"{checks.brief(path)} is null at {_place(path, nulls.argmax())}. "
            "Fill its nulls, or drop the column."
        )
    return bool(nulls.any())


def _shape(path: str, lengths: Array) -> tuple[int, int]:
    if at := (lengths != lengths[0]).argmax():
        raise InvalidData(
            f"{checks.brief(path)} has {lengths[0]} values at {_place(path, 0)}, and "
            f"{lengths[at]} at {_place(path, at)}. {fields.VARYING} Or drop the column."
        )
    return len(lengths), int(lengths[0])


def _reshaped(items: Any, shape: tuple[int, int]) -> Any:
    structure, leaves = nest.flatten(items, "columns")
    return structure.build(leaf.reshape(*shape, *leaf.shape[1:]) for leaf in leaves)
