"""The rules by which fields join: the same layout, and dtypes that widen and lose nothing."""

import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.values import absent, cells, fields, nest
from rltask.values.fields import Array, Field, Fields, from_leaves

# The paths of the uint8 columns whose values a task was given in a wider dtype.
Narrowed = Container[str] | None

_EXTRAS_HINT = " If a task's random first episodes lack some, use initial_trajectories=[]."


def completed(field: Field, other: Field) -> Field:
    """Returns observations with the absent parts, and their flags, that `other` calls for."""
    if field.structure is other.structure or field.structure == other.structure:
        return field
    ours, theirs = (f.structure.build(iter(f.columns)) for f in (field, other))
    return from_leaves("observations", absent.completed(ours, theirs, field.columns[0].shape[:1]))


def united(dicts: Sequence[Field]) -> Field:
    """Returns the first of some fields that are dicts, with zeros for the others' further keys."""
    rows, whole = len(dicts[0].columns[0]), dict[Any, Any]()
    for field in dicts:
        zeros = (np.zeros((rows, *c.shape[1:]), c.dtype) for c in field.columns)
        parts = field.structure.build(zeros if whole else iter(field.columns))
        whole |= {key: part for key, part in parts.items() if key not in whole}
    return from_leaves("annotations", whole)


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
    narrowed: Narrowed = None,
    fixed: Container[int] = (),
) -> list[np.dtype[Any]]:
    """Returns the dtypes in which `held`'s columns can also take the incoming rows.

    A column keeps its dtype if that holds the new values exactly, and otherwise widens if
    that loses nothing. `stored(i)` yields what column i holds, and is called only to widen.
    Arrays of uint8 are pixels, among which other values would be on another scale. So their column
    widens only if it is one of the `narrowed`, or if that is None. Otherwise a column of float
    observations becomes theirs when they arrive, as after a reset that has returned `np.zeros`.
    The `fixed` columns keep their dtypes, and the caller checks their values.
    """
    for field in incoming:
        check_layout(name, held, field)
    dtypes = []
    for leaf, column in enumerate(held.columns):
        dtype, new = column.dtype, [field.columns[leaf] for field in incoming]
        if leaf in fixed:
            dtypes.append(dtype)
            continue
        misfits = [array for array in new if not holds(dtype, array)]
        for array in misfits:
            dtype = dtype if holds(dtype, array) else _promote(dtype, array.dtype)
        given = [column, *new] if name == "observations" and dtype.kind == "f" else [column]
        has_pixels = column.ndim > 1 and any(array.dtype == np.uint8 for array in given)
        if has_pixels and narrowed is not None and held.structure.paths(name)[leaf] not in narrowed:
            dtype = np.dtype(np.uint8)
        if misfits or dtype != column.dtype:
            for array in itertools.chain(new, stored(leaf)):
                if not holds(dtype, array):
                    path = held.structure.paths(name)[leaf]
                    kinds = sorted({str(a.dtype) for a in new})
                    if has_pixels and dtype == np.uint8:
                        raise fields.two_scales(path, array)
                    raise no_joint_dtype(path, column.dtype, " and ".join(kinds))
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
        hint = _EXTRAS_HINT * (name == "extras")
        if _tuple_sizes(field.structure) != _tuple_sizes(held.structure):
            is_leaf = "leaf" in (field.structure.kind, held.structure.kind)
            hint = (
                " A tuple is a nest, and a list is an array." if is_leaf else f" {fields.VARYING}"
            )
        raise InvalidData(
            f"{name} is given as {_describe(field)}, but earlier steps have {_describe(held)}. "
            f"Every step must have the same structure.{hint}"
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
                f"steps have shape {old.shape[1:]}. Every step must have the same shape. "
                + fields.VARYING
            )


def _tuple_sizes(structure: nest.Structure) -> list[int]:
    own = [len(structure.children)] * (structure.kind == "tuple")
    return own + [size for child in structure.children for size in _tuple_sizes(child)]


def _describe(field: Field) -> str:
    return repr(field.structure.build(f"shape {column.shape[1:]}" for column in field.columns))


def with_step(
    held: Fields,
    step: dict[str, Field | None],
    row: int,
    observation_row: int,
    narrowed: Narrowed = None,
) -> Fields:
    """Returns the step's fields with the step written in. Nothing is written if any is refused."""
    before, new = held.get("observations"), step["observations"]
    if before and new and new.structure is not before.structure:
        new = completed(new.as_row(), before)
        held = held | {"observations": completed(before, new)}
        step = step | {"observations": new.row(0)}
    grown = {
        name: _with_room(name, held.get(name), v, row + 2, narrowed)
        for name, v in step.items()
        if v is not None or name in held
    }
    result = {}
    for name, field in grown.items():
        if field is not None:
            result[name] = field
            if (value := step[name]) is not None:
                index = observation_row if name == "observations" else row
                for column, leaf in zip(field.columns, value.columns, strict=True):
                    assign(column, index, leaf)
    return result


def _with_room(
    name: str, held: Field | None, step: Field | None, rows: int, narrowed: Narrowed
) -> Field | None:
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
        dtypes = joint_dtypes(
            name, held, [step.as_row()], lambda leaf: [held.columns[leaf]], narrowed
        )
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
    column[index] = assignable(column, values)


def assignable(column: Array, values: Array) -> Array:
    """Returns values for a column, less any imaginary parts of zero, of which NumPy would warn."""
    return values.real if values.dtype.kind == "c" and column.dtype.kind != "c" else values
