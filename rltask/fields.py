"""Fields: nests of arrays with one row per step, and the rules by which two of them join."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rltask import absent, cells, nest
from rltask.checks import brief
from rltask.errors import InvalidData
from rltask.ragged import Ragged

Array = NDArray[Any]

NAMES = ("observations", "actions", "dist_inputs", "rewards", "returns", "extras", "annotations")
_EXTRAS_HINT = " If a task's random first episodes lack some, use initial_trajectories=[]."
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Field(NamedTuple):
    """A nest whose leaves, its columns, share their first axis."""

    structure: nest.Structure
    columns: tuple[Array, ...]

    def rows(self, start: int, stop: int) -> "Field":
        """Returns a view of some rows."""
        return Field(self.structure, tuple([column[start:stop] for column in self.columns]))

    def copy(self) -> "Field":
        return Field(self.structure, tuple([column.copy() for column in self.columns]))

    def copy_out(self, index: int | slice) -> Any:
        """Returns a copy of one row or of several, as a nest."""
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


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"  # JAX's bfloat16


def as_leaf(value: Any, path: str) -> Array:
    """Returns numbers as an array, and text and Ragged lists as cells."""
    try:
        if not isinstance(value, str | Ragged):
            return as_array(value, path)
    except _NotNumeric as error:
        if (column := cells.column_of(value)) is None:
            remedy = (
                "Give numbers, arrays, text or rltask.Ragged, alone or in dicts and tuples. "
                "A list is an array: for a list of dicts, give a dict of lists."
            )
            raise InvalidData(f"{error} {remedy}") from None
        return column
    return np.asarray(cells.column_of(value))


class _NotNumeric(InvalidData):
    pass


def as_array(value: Any, path: str) -> Array:
    """Returns numbers as a NumPy array, without a copy where they already are one."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidData(f"{path} is {brief(value)}, which is not an array: {error}") from None
    if not is_numeric(array.dtype):
        raise _NotNumeric(f"{path} is {brief(value)}, which is not numeric.")
    if isinstance(value, list) and array.dtype.kind == "f" and (abs(array) >= 2.0**53).any():
        for given in np.array(value, dtype=object).flat:
            if isinstance(given, int | np.integer) and float(given) != int(given):
                raise InvalidData(
                    f"{path} mixes floats with the integer {given}, which no float holds. "
                    "Keep them in separate leaves."
                )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def split(name: str, value: Any) -> Field | None:
    """Returns a nest's leaves as arrays, or None if it has no leaves."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return Field(nest.LEAF, (value,))
    if not isinstance(value, tuple) and value is not None and not hasattr(value, "keys"):
        return plain(as_leaf(value, name))
    structure, leaves = nest.flatten(value, name)
    if not leaves:
        return None
    return Field(structure, tuple(map(as_leaf, leaves, structure.paths(name))))


def required(name: str, value: Any) -> Field:
    if (field := split(name, value)) is None:
        raise InvalidData(f"{name} is {brief(value)}, but it must hold a number or array.")
    return field


def copied(name: str, value: Any) -> Any:
    """Returns a nest with NumPy copies of its leaves."""
    return (
        value.copy() if type(value) is np.ndarray else required(name, value).copy_out(slice(None))
    )


def completed(field: Field, other: Field) -> Field:
    """Returns observations with the absent parts, and their flags, that `other` calls for."""
    if field.structure is other.structure or field.structure == other.structure:
        return field
    ours, theirs = (f.structure.build(iter(f.columns)) for f in (field, other))
    return from_leaves("observations", absent.completed(ours, theirs, field.columns[0].shape[:1]))


def from_leaves(name: str, nested: Any) -> Field:
    """Returns the field of a nest whose leaves are columns already."""
    structure, leaves = nest.flatten(nested, name)
    return Field(structure, tuple(leaves))


def concatenated(name: str, parts: Sequence[Field]) -> Field:
    """Returns a copy of the rows of several fields, joined by the rules of a store."""
    example = parts[0]
    if name == "observations" and any(part.structure != example.structure for part in parts):
        for part in parts:
            example = completed(example, part)
        parts = [completed(part, example) for part in parts]
    dtypes = joint_dtypes(name, example, parts, lambda _: ())
    leaves = zip(*(part.columns for part in parts), strict=True)
    columns = (
        np.concatenate(leaf, dtype=d, casting="unsafe")
        for leaf, d in zip(leaves, dtypes, strict=True)
    )
    return Field(example.structure, tuple(columns))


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
    finite = np.abs(array.astype(np.float64)) <= _FLOAT32_MAX
    if not finite.all():
        step = int(np.argmin(finite))
        raise _not_finite(f"{name}[{step}]" if array.ndim else name, array.flat[step])
    return array.astype(np.float32)


def as_scalar(name: str, value: Any) -> float:
    """Returns one reward or return, refusing it if it is not finite in float32."""
    if not isinstance(value, float | int):
        array = as_array(value, name)
        if array.size != 1 or array.dtype.kind == "c":
            raise InvalidData(f"{name} is {brief(value)}, but it must be one real number.")
        value = array.item()
    if not abs(value) <= _FLOAT32_MAX:
        raise _not_finite(name, value)
    return float(value)


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    array = as_array(value, name)
    if array.size != 1:
        raise InvalidData(f"{name} is {brief(value)}, but it must be one True or False.")
    return bool(array.item())


def _not_finite(path: str, value: Any) -> InvalidData:
    shown = "NaN (nan)" if value != value else value
    return InvalidData(
        f"{path} is {shown}, but it must be finite in float32. Fix or scale it at its source."
    )


def holds(dtype: np.dtype[Any], array: Array) -> bool:
    """Says whether `dtype` holds every value of `array` exactly."""
    if array.dtype == dtype or not array.size:
        return True
    if array.dtype.kind == "c" or dtype.kind == "c":
        if dtype.kind != "c":
            return not array.imag.any() and holds(dtype, array.real)
        part = np.zeros(0, dtype).real.dtype
        return holds(part, array.real) and holds(part, array.imag)
    if not _in_range(dtype, array):
        return False
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        cast = array.astype(dtype)
        if not _in_range(array.dtype, cast):
            return False
        back = cast.astype(array.dtype)
        return bool(((back == array) | ((back != back) & (array != array))).all())


def _in_range(dtype: np.dtype[Any], array: Array) -> bool:
    """Guards a cast to an integer type, which can wrap and then wrap back unnoticed."""
    if dtype.kind not in "iu":
        return True
    limits = np.iinfo(dtype)
    return bool(limits.min <= array.min().item() and array.max().item() <= limits.max)


def joint_dtypes(
    name: str,
    held: Field,
    incoming: Sequence[Field],
    stored: Callable[[int], Iterable[Array]],
) -> list[np.dtype[Any]]:
    """Returns the dtypes in which `held`'s columns can also take the incoming rows.

    A column keeps its dtype if that holds the new values exactly, and otherwise widens if
    that loses nothing. `stored(i)` yields what column i holds, and is called only to widen.
    """
    for field in incoming:
        check_layout(name, held, field)
    dtypes = []
    for leaf, column in enumerate(held.columns):
        dtype, widens = column.dtype, False
        for field in incoming:
            if not holds(dtype, field.columns[leaf]):
                dtype, widens = _promote(dtype, field.columns[leaf].dtype), True
        if widens:
            new = [field.columns[leaf] for field in incoming]
            if not all(holds(dtype, array) for array in itertools.chain(new, stored(leaf))):
                given = " and ".join(sorted({str(array.dtype) for array in new}))
                raise no_joint_dtype(held.structure.paths(name)[leaf], column.dtype, given)
        dtypes.append(dtype)
    return dtypes


def no_joint_dtype(path: str, held: np.dtype[Any], given: str) -> InvalidData:
    return InvalidData(
        f"{path} holds {held} and is given {given}, and no dtype keeps the values of both exactly. "
        "Use one dtype for it throughout."
    )


def _promote(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any]:
    try:
        return np.promote_types(first, second)
    except TypeError:  # NumPy has no rule for bfloat16 and its kin.
        return np.dtype(np.float64)


def check_layout(name: str, held: Field, field: Field) -> None:
    """Refuses a field that no change of numeric dtypes lets stand beside `held`."""
    if field.structure is not held.structure and field.structure != held.structure:
        raise InvalidData(
            f"{name} is given as {_describe(field)}, but earlier steps have {_describe(held)}. "
            f"Every step must have the same structure.{_EXTRAS_HINT * (name == 'extras')}"
        )
    for leaf, (old, new) in enumerate(zip(held.columns, field.columns, strict=True)):
        if cells.kind_of(old.dtype) != cells.kind_of(new.dtype):
            had, has = (cells.kind_of(c.dtype).replace("_", " ") or "numbers" for c in (old, new))
            raise InvalidData(
                f"{held.structure.paths(name)[leaf]} is given {has}, but earlier steps have "
                f"{had}. Every step must have the same kind of value."
                + " An empty list of scored ids is Ragged([], [])."
                * (had == "scored ids")
            )
        if old.shape[1:] != new.shape[1:]:
            raise InvalidData(
                f"{held.structure.paths(name)[leaf]} has shape {new.shape[1:]}, but earlier "
                f"steps have shape {old.shape[1:]}. Every step must have the same shape: "
                "give a list of ids whose length varies as a rltask.Ragged."
            )


def _describe(field: Field) -> str:
    return repr(field.structure.build(f"shape {column.shape[1:]}" for column in field.columns))


def with_step(
    held: Fields, step: dict[str, Field | None], row: int, observation_row: int
) -> Fields:
    """Returns the step's fields with the step written in. Nothing is written if any is refused."""
    before, new = held.get("observations"), step["observations"]
    if before and new and new.structure is not before.structure:
        new = completed(new.as_row(), before)
        held = held | {"observations": completed(before, new)}
        step = step | {"observations": new.row(0)}
    grown = {name: _with_room(name, held.get(name), v, row + 2) for name, v in step.items()}
    result = {}
    for name, field in grown.items():
        if field is not None:
            result[name] = field
            if (value := step[name]) is not None:
                index = observation_row if name == "observations" else row
                for column, leaf in zip(field.columns, value.columns, strict=True):
                    assign(column, index, leaf)
    return result


def _with_room(name: str, held: Field | None, step: Field | None, rows: int) -> Field | None:
    """Returns `held`, or a larger or wider copy, that has `rows` rows and can take `step`.

    `step`'s leaves have no row axis. New rows are zero, and so is all of a field that is new.
    """
    if held is None:
        if step is None:
            return None
        empty = (np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in step.columns)
        return Field(step.structure, tuple(empty))
    columns = held.columns
    if step is not None and not is_alike(held, step):
        dtypes = joint_dtypes(name, held, [step.as_row()], lambda leaf: [held.columns[leaf]])
        columns = tuple(c.astype(d, copy=False) for c, d in zip(columns, dtypes, strict=True))
    if len(columns[0]) < rows:
        columns = tuple(_grown(column, max(2 * len(column), rows, 16)) for column in columns)
    return held if columns is held.columns else Field(held.structure, columns)


def is_alike(held: Field, step: Field) -> bool:
    """Says whether one step's leaves have just the structure, shapes and dtypes of held rows."""
    if step.structure is not held.structure and step.structure != held.structure:
        return False
    for column, leaf in zip(held.columns, step.columns, strict=True):
        if column.dtype != leaf.dtype or column.shape[1:] != leaf.shape:
            return False
    return True


def _grown(column: Array, rows: int) -> Array:
    grown = np.zeros((rows, *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown


def assign(column: Array, index: int | slice | Array, values: Array) -> None:
    """Writes values that the column's dtype is known to hold."""
    is_narrowed = values.dtype.kind == "c" and column.dtype.kind != "c"
    column[index] = values.real if is_narrowed else values
