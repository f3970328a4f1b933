"""Bringing observations and actions to the dtypes that their spaces declare."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rltask.values import fields, joining, nest
from rltask.values.fields import Array

_UINT8 = np.dtype(np.uint8)
Cast = Callable[[str, np.dtype[Any], Array], Array]  # Takes a path, the declared dtype, and a leaf.


def _mapped(cast: Cast, space: Any, value: Any, path: str) -> Any:
    """Casts each leaf for which a space, or a nest of dm_env's specs, declares a dtype."""
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping) and isinstance(value, Mapping):
        own = {k: _mapped(cast, parts.get(k), v, f"{path}/{k}") for k, v in value.items()}
        if all(own[key] is value[key] for key in own):
            return value
        return type(value)(own) if type(value) is collections.OrderedDict else own
    if isinstance(parts, tuple | list) and isinstance(value, tuple) and len(parts) == len(value):
        names = getattr(value, "_fields", range(len(value)))
        items = [_mapped(cast, parts[at], value[at], f"{path}/{k}") for at, k in enumerate(names)]
        form = type(value) if hasattr(value, "_fields") else type(parts)  # A spec's may be a list.
        return (
            form(*items)
            if hasattr(form, "_fields")
            else items
            if parts is space and form is list
            else tuple(items)
        )
    dtype = getattr(space, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or nest.is_nest(value):
        return value
    if value is None or (leaf := fields.as_leaf(value, path)).dtype.hasobject:
        return value
    made = cast(path, dtype, leaf)
    return value if made is leaf else made[()]


def for_environment(space: Any, action: Any, rounds: bool = False) -> Any:
    """Returns an action in the space's dtypes where they hold it. Floats only if it `rounds`."""

    def cast(path: str, dtype: np.dtype[Any], leaf: Array) -> Array:
        fits = rounds if dtype.kind == "f" else joining.holds(dtype, leaf)
        return leaf.astype(dtype, copy=False) if fits else leaf

    return (
        action
        if getattr(action, "dtype", 0) is getattr(space, "dtype", 1)
        else _mapped(cast, space, action, "action")
    )


class Observer:
    """Shows each part of an observation in its space's dtype, for as long as that holds it exactly.

    Arrays of uint8 are pixels, which learners divide by 255. So a part that begins as such stays so
    whatever its space says, and one that comes both so and as other values is refused.
    """

    def __init__(self, space: Any) -> None:
        self._space = space
        self._dtypes: dict[str, np.dtype[Any]] = {}  # In which each part is shown.
        self._pixels: set[str] = set()  # The parts that have come as uint8 arrays ...
        self._others: dict[str, Array] = {}  # ... and a value of each that uint8 has not held.
        self.narrowed: set[str] = set()  # Those that have only been made uint8 here.
        self._usual: Any = None  # The dtype of a whole observation that needs no second look.

    def __call__(self, observation: Any, n_axes: int = 0) -> Any:
        """Takes one observation, or with `n_axes=1` one for each environment."""
        if type(observation) is np.ndarray and observation.dtype is self._usual:
            return observation
        shown = _mapped(
            functools.partial(self._cast, n_axes), self._space, observation, "observations"
        )
        self._usual = shown.dtype if shown is observation and type(shown) is np.ndarray else None
        return shown

    def _cast(self, n_axes: int, path: str, declared: np.dtype[Any], leaf: Array) -> Array:
        is_pixels = leaf.dtype == _UINT8 and leaf.ndim > n_axes
        dtype = self._dtypes.setdefault(path, _UINT8 if is_pixels else declared)
        fits = joining.holds(dtype, leaf)
        if is_pixels:
            self._pixels.add(path)
            self.narrowed.discard(path)
        elif dtype == _UINT8 and path not in self._pixels:
            self.narrowed.add(path)
        if dtype == _UINT8 and not fits:
            if path in self._pixels:
                raise fields.two_scales(path, leaf)
            self._others[path] = leaf.copy()
        if is_pixels and path in self._others:
            raise fields.two_scales(path, self._others[path])
        if not fits:
            self._dtypes[path] = leaf.dtype
        return leaf.astype(dtype, copy=False) if fits else leaf
