"""Turning a caller's values into rows of their columns. Each returns None if one does not fit.

The C reads the usual values itself, and calls the first three functions for the rest.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import Branch, Form, Role
from rltask.values import cells, dtypes, fields, joining, nest
from rltask.values.fields import Array
from rltask.values.ragged import Ragged

Sources = dict[int, Array]  # By column, its rows. A column without any gets zeros.
_CLASSES = {"text": str, "bytes": bytes}
# For the C: the class of each dtype's values, and a Ragged's dtype and the names of its slots.
CELLS = {
    dtype: (
        _CLASSES.get(kind, Ragged),
        cells.ITEMS.get(kind),
        "_dtype",
        "_data",
    )
    for kind, dtype in cells.DTYPES.items()
}


def as_array(value: Any) -> Array | None:
    """Returns a leaf as an array of numbers or of cells."""
    if type(value) is np.ndarray and value.dtype in cells.DTYPES.values():
        return value
    try:
        return None if nest.is_nest(value) else fields.as_leaf(value, "")
    except InvalidData:
        return None


def cast(array: Array, dtype: np.dtype[Any], rounds: bool = False) -> Array | None:
    """Returns a contiguous array of this dtype with the same values, or perhaps rounded floats."""
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    if not (fields.is_numeric(array.dtype) and fields.is_numeric(dtype)):
        return None
    if not (dtypes.takes if rounds else joining.holds)(dtype, array):
        return None
    joining.assign(rows := np.empty(array.shape, dtype), ..., array)  # type: ignore[arg-type]
    return rows


def opened(branch: Branch, value: Any) -> Any:
    """Returns the parts of a branch, in a dict or a tuple as `branch.parts` has them."""
    if isinstance(branch.parts, dict):
        return dict(value) if isinstance(value, Mapping) else None
    if not isinstance(maker := branch.make, nest.Maker):
        return value if type(value) is maker else None
    if type(value) is not maker.dataclass:
        return None
    is_alike = all(repr(getattr(value, k)) == repr(v) for k, v in maker.static.items())
    return tuple([getattr(value, name) for name in maker.names]) if is_alike else None


def leaf_rows(form: Form, column: int, value: Any, lead: tuple[int, ...]) -> Array | None:
    """Returns a leaf in its column's dtype. `lead` is its shape before that of a row."""
    array, example = as_array(value), form.examples[column]
    if array is None or array.shape != lead + example.shape[1:]:
        return None
    may_narrow = example.dtype.kind == "f" and form.roles[column] == Role.OBSERVATION
    is_pixels = array.dtype == np.uint8 and example.ndim > 1  # See `joining.joint_dtypes`.
    is_fixed = any(form.fixed[column : column + 1])
    return (
        None if may_narrow and is_pixels and not is_fixed else cast(array, example.dtype, is_fixed)
    )


def nest_rows(form: Form, node: Any, value: Any, lead: tuple[int, ...]) -> Sources | None:
    """Returns the rows of each leaf of a nest, for one of `form.nests` or a part of one."""
    if node is None or value is None:
        return {} if value is node else None
    if isinstance(node, int):
        rows = leaf_rows(form, node, value, lead)
        return None if rows is None else {node: rows if lead else rows[None]}
    if (parts := opened(node, value)) is None:
        return None
    sources, is_dict, flags = Sources(), isinstance(parts, dict), node.flags or {}
    if flags:
        parts = {
            f: np.full(lead, parts[k] is not None) for k, f in flags.items() if k in parts
        } | parts
    if len(parts) != len(node.parts):
        return None
    for key in node.parts if is_dict else range(len(parts)):
        if is_dict and key not in parts:
            return None
        is_absent = key in flags and parts[key] is None
        if (own := {} if is_absent else nest_rows(form, node.parts[key], parts[key], lead)) is None:
            return None
        sources |= own
    return sources


def each(value: Any, lead: tuple[int, ...], dtype: type) -> Array | None:
    """Returns each environment's reward, as float64, or its flag, as bool."""
    array = np.zeros(lead, bool) if value is False and dtype is bool else as_array(value)
    if array is None or not np.can_cast(array.dtype, np.float64):
        return None
    if array.shape != lead if lead else array.size != 1:
        return None
    is_unclear = dtype is bool and array.dtype.kind not in "biu"
    return cast(array.ravel(), np.dtype(bool)) if is_unclear else array.ravel().astype(dtype)


def gaps(discounts: Any, lead: tuple[int, ...], /) -> Array | None:
    """Returns `fields.as_gaps` of discounts of this shape, if each lies from -1 to 1."""
    if (given := each(discounts, lead, float)) is None or not (abs(given) <= 1).all():
        return None
    return fields.as_gaps("", given.reshape(lead), lead)
