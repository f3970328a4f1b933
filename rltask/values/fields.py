"""Fields: nests of arrays with one row per step, made from the values that users give."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rltask.errors import InvalidData
from rltask.values import cells, nest
from rltask.values.checks import brief, listed_size

Array = NDArray[Any]

# A step may lack these two fields. So each comes with a boolean one that says which have it.
MARKS = {"dist_inputs": "has_dist_inputs", "extras": "has_extras"}
# 1 less each step's discount, so that a step without one reads right as zero.
GAPS = "discount_gaps"
NAMES = (
    "observations",
    "actions",
    "dist_inputs",
    "rewards",
    "returns",
    "extras",
    "annotations",
    *MARKS.values(),
    GAPS,
)
VARYING = "Give a list of ids whose length varies as a rltask.Ragged, or pad it to an array."
ONE_AGENT = "Several agents need a writer each: call store.writer() once for every agent."
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Field(NamedTuple):
    """A nest whose leaves, its columns, share their first axis."""

    structure: nest.Structure
    columns: tuple[Array, ...]

    def rows(self, start: int, stop: int) -> "Field":
        """Returns a view of some rows."""
        return Field(self.structure, tuple([column[start:stop] for column in self.columns]))

    def copy(self) -> "Field":
        return Field(self.structure, tuple([column.copy() for column in self.columns]))

    def copy_out(self, index: int | slice | tuple[()]) -> Any:
        """Returns a copy of one row, of several or with () of all, as a nest."""
        if self.structure is nest.LEAF:  # Spares the generator, once for each step that is played.
            return cells.shown(self.columns[0][index].copy())
        return self.structure.build(cells.shown(column[index].copy()) for column in self.columns)

    def as_nest(self) -> Any:
        """Returns the rows as users see them, without a copy."""
        return self.structure.build(map(cells.shown, self.columns))

    def row(self, index: int) -> "Field":
        """Returns a view of one row, without the row axis."""
        return Field(self.structure, tuple([column[index, ...] for column in self.columns]))

    def as_row(self) -> "Field":
        """Returns a view of one step's leaves, with a row axis."""
        return Field(self.structure, tuple([leaf[None] for leaf in self.columns]))


Fields = dict[str, Field]


def plain(column: Array) -> Field:
    return Field(nest.LEAF, (column,))


def steps_between(given: Fields, start: int, stop: int) -> Fields:
    """Returns views of some steps' rows, and of the observation after the last of them."""
    return {name: f.rows(start, stop + (name == "observations")) for name, f in given.items()}


def marked(given: Fields) -> Fields:
    """Returns fields with the MARKS that they lack, for steps that all have what is given."""
    lacking = (name for name, mark in MARKS.items() if name in given and mark not in given)
    return given | {MARKS[n]: plain(np.ones(len(given[n].columns[0]), bool)) for n in lacking}


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"  # JAX's bfloat16


def as_leaf(value: Any, path: str) -> Array:
    """Returns numbers as an array, and text, bytes and Ragged lists as cells."""
    if cells.begins_with_cell(value):
        listed_size(path, value)
    elif is_numeric((array := _as_any(value, path)).dtype):
        return array
    if (column := cells.column_of(value)) is None:
        raise InvalidData(
            f"{path} is {brief(value)}, which is not numeric. Give numbers, arrays, text, bytes or "
            "rltask.Ragged, alone or in dicts, tuples and dataclasses. A list is an array, of one "
            "shape and one kind of value: for a list of dicts, give a dict of lists."
        )
    return column


def as_array(value: Any, path: str) -> Array:
    """Returns numbers as a NumPy array, without a copy where they already are one."""
    if not is_numeric((array := _as_any(value, path)).dtype):
        raise InvalidData(f"{path} is {brief(value)}, which is not numeric.")
    return array


def _as_any(value: Any, path: str) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    if isinstance(value, (list, tuple, range)):
        listed_size(path, value)
    elif isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        remedy = "Give its filled(...), and its mask as another value."
        raise InvalidData(f"{path} has masked entries, which would be stored as real. {remedy}")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidData(f"{path} is {brief(value)}, which is not an array: {error}") from None
    if not is_numeric(array.dtype):
        return array
    if isinstance(value, list) and array.dtype.kind == "f" and array.ndim > 1:
        has_pixels = any(getattr(row, "dtype", None) == np.uint8 for row in value)
        if has_pixels and not np.isin(array, range(256)).all():
            raise two_scales(path, array)
    if isinstance(value, list) and array.dtype == float and np.count_nonzero(abs(array) >= 2.0**53):
        for given in np.array(value, dtype=object).flat:
            if isinstance(given, int | np.integer) and float(given) != int(given):
                raise InvalidData(
                    f"{path} mixes floats with the integer {given}, which no float holds. "
                    "Keep them in separate leaves."
                )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def two_scales(path: str, other: Array) -> InvalidData:
    return InvalidData(
        f"{path} is given both as uint8 arrays and as {other.dtype} values from "
        f"{other.real.min():g} to {other.real.max():g}, which uint8 does not hold, so they may be "
        "on two scales. Give every one as uint8, and divide in the learner, or every one as floats."
    )


def split(name: str, value: Any) -> Field | None:
    """Returns a nest's leaves as arrays, or None if it has no leaves."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return Field(nest.LEAF, (value,))
    if value is not None and not nest.is_nest(value):
        return plain(as_leaf(value, name))
    structure, leaves = nest.flatten(value, name)
    if not leaves:
        return None
    return Field(structure, tuple(map(as_leaf, leaves, structure.paths(name))))


def required(name: str, value: Any) -> Field:
    if (field := split(name, value)) is None:
        hint = f" {VARYING}" * isinstance(value, tuple)
        raise InvalidData(f"{name} is {brief(value)}, but it must hold a number or array.{hint}")
    return field


def copied(name: str, value: Any) -> Any:
    """Returns a nest with NumPy copies of its leaves."""
    return (
        value.copy() if type(value) is np.ndarray else required(name, value).copy_out(slice(None))
    )


def from_leaves(name: str, nested: Any) -> Field:
    """Returns the field of a nest whose leaves are columns already."""
    structure, leaves = nest.flatten(nested, name)
    return Field(structure, tuple(leaves))


def where(chosen: Array, first: Field, second: Field) -> Field:
    """Returns the chosen rows of one field, and the other rows of another."""
    pairs = zip(first.columns, second.columns, strict=True)
    return Field(
        first.structure,
        tuple([np.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs]),
    )


def as_float32(name: str, values: Any) -> Array:
    """Returns a copy of rewards or returns in float32, refusing any that is not finite."""
    array = as_array(values, name)
    if array.dtype.kind == "c":
        raise InvalidData(f"{name} is {brief(values)}, but it must be real.")
    if array.dtype == np.float32 and np.isfinite(array).all():
        return array.copy()
    finite = np.abs(array.astype(np.float64)) <= FLOAT32_MAX
    if not finite.all():
        step = int(np.argmin(finite))
        at = [int(i) for i in np.unravel_index(step, array.shape)]
        raise _not_finite(f"{name}{at or ''}", array.flat[step])
    return array.astype(np.float32)


def as_gaps(name: str, discounts: Any, shape: tuple[int, ...]) -> Array:
    """Returns float64 GAPS, which give back exactly the float32 of each discount."""
    array = as_array(discounts, name)
    array = array.reshape(()) if array.size == 1 and not shape else array
    is_real = array.dtype.kind != "c"
    if array.shape != shape or not (is_real and ((array >= -1) & (array <= 1)).all()):
        wanted = f"have shape {shape}, and lie" if shape else "be one number"
        raise InvalidData(f"{name} is {brief(discounts)}, but it must {wanted} from -1 to 1.")
    return np.asarray(1 - array.astype(np.float32).astype(np.float64))


def as_scalar(name: str, value: Any) -> float:
    """Returns one reward or return, refusing it if it is not finite in float32."""
    if not isinstance(value, float | int):
        if isinstance(value, Mapping):
            raise InvalidData(f"{name} is {brief(value)}, but it must be one number. {ONE_AGENT}")
        array = as_array(value, name)
        if array.size != 1 or array.dtype.kind == "c":
            raise InvalidData(f"{name} is {brief(value)}, but it must be one real number.")
        value = array.item()
    if not abs(value) <= FLOAT32_MAX:
        raise _not_finite(name, value)
    return float(value)


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if (flags := as_flags(name, value)).size != 1:
        raise InvalidData(f"{name} is {brief(value)}, but it must be one True or False.")
    return bool(flags.item())


def as_flags(name: str, values: Any) -> Array:
    """Returns a copy as booleans. Any integer will do, but of the floats only 0 and 1."""
    array = as_array(values, name)
    if array.dtype.kind not in "biu" and not ((array == 0) | (array == 1)).all():
        raise InvalidData(f"{name} is {brief(values)}, but it must be True or False.")
    return array.astype(bool)


def _not_finite(path: str, value: Any) -> InvalidData:
    shown = "NaN (nan)" if value != value else value
    return InvalidData(
        f"{path} is {shown}, but it must be finite in float32. Fix or scale it at its source."
    )


def expand(starts: Array, counts: Array) -> Array:
    """Returns the ranges of `counts[i]` numbers from `starts[i]` on, end to end."""
    return np.asarray(
        np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    )


def to_nests(given: Fields) -> dict[str, Any]:
    """Returns each field as a nest of its columns, for a pickle."""
    return {name: field.structure.build(iter(field.columns)) for name, field in given.items()}


def from_nests(nests: Mapping[str, Any]) -> Fields:
    """The inverse of `to_nests`."""
    return {name: from_leaves(name, value) for name, value in nests.items()}
