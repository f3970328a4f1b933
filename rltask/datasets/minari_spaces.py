"""Steps in the types that Minari writes, and spaces that hold them."""

import functools
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltask import envs
from rltask.envs.spaces import is_a
from rltask.errors import InvalidData
from rltask.values import checks, fields, joining, nest
from rltask.values.fields import Field


def plain(value: Any) -> Any:
    """Returns a nest in the types that Minari writes."""
    if nest.is_dataclass(value):
        value = {name: getattr(value, name) for name in nest.Maker.of(value).names}
    if isinstance(value, Mapping):
        parts = {str(key): plain(part) for key, part in value.items() if part is not None}
        if bad := [key for key in parts if "/" in key or key in ("", ".")]:
            raise InvalidData(f"Minari cannot keep the key {bad[0]!r}. Rename it.")
        return parts
    if isinstance(value, tuple):
        return tuple(plain(part) for part in value if part is not None)
    if value.dtype.kind in "biuf":
        return value
    if not all(isinstance(item, str) for item in value):
        raise InvalidData(
            f"Minari keeps real numbers and one text to a step, but not {checks.brief(value[0])}. "
            "Decode bytes and pad lists into arrays, or share the store by its save."
        )
    return value.tolist()


def checked(name: str, field: Field, space: Any) -> Any:
    """Returns a space for a field: the one that is given, if the field has its shapes."""
    if space is None:
        return _space_of(plain(field.as_nest()))
    zeros = fields.split(name, envs.spaces.zeros(space))
    ours = fields.required(name, plain(field.as_nest()))
    if (
        zeros is None
        or zeros.structure != ours.structure
        or any(
            zero.shape != column.shape[1:] or zero.dtype.hasobject != column.dtype.hasobject
            for zero, column in zip(zeros.columns, ours.columns, strict=True)
        )
    ):
        raise InvalidData(
            f"The {name}, of shapes {[c.shape[1:] for c in ours.columns]}, do not fit the space "
            f"{space}. Give the right env, or a store without one."
        )
    return space


def _space_of(value: Any) -> Any:
    from gymnasium import spaces

    if isinstance(value, dict):
        return spaces.Dict({key: _space_of(part) for key, part in value.items()})
    if isinstance(value, tuple):
        return spaces.Tuple(map(_space_of, value))
    if isinstance(value, list):
        return spaces.Text(2**16, min_length=0, charset=string.printable)
    return spaces.Box(*envs.spaces.widest_bounds(value.dtype), value.shape[1:], value.dtype)


def holding(name: str, space: Any, values: Sequence[Any]) -> Any:
    """Returns the space, with each box's dtype and bounds as wide as the plain values need.

    A value outside any other space is refused. Text is not looked at.
    """
    if is_a(space, "Dict"):
        parts = space.spaces.items()
        return type(space)([(k, holding(name, own, [v[k] for v in values])) for k, own in parts])
    if is_a(space, "Tuple"):
        return type(space)([holding(name, s, [v[i] for v in values]) for i, s in enumerate(space)])
    if is_a(space, "Text"):
        return space
    low, high = (
        functools.reduce(pick, (pick.reduce(value) for value in values))
        for pick in (np.fmin, np.fmax)
    )
    is_exact = all(joining.holds(space.dtype, value) for value in values)
    if is_a(space, "Box"):
        dtype = space.dtype if is_exact else low.dtype
        if not all(joining.holds(dtype, bound) for bound in (space.low, space.high)):
            dtype = np.promote_types(dtype, space.dtype)
        low, high = np.fmin(space.low, low), np.fmax(space.high, high)
        return type(space)(np.array(low, dtype), np.array(high, dtype), space.shape, dtype)
    if not (is_exact and all(space.contains(bound.astype(space.dtype)) for bound in (low, high))):
        raise InvalidData(
            f"The {name} run from {checks.brief(low.tolist())} to {checks.brief(high.tolist())}, "
            f"and not all lie in the space {space}. Give the right env, or a store without one."
        )
    return space


def cast(space: Any, value: Any) -> Any:
    """Returns plain values in the dtypes of a space that holds them."""
    if isinstance(value, dict):
        return {key: cast(space[key], part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(cast, space, value))
    return value if isinstance(value, list) else value.astype(space.dtype, copy=False)
