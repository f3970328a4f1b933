"""What an environment's declared spaces say about its observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask.episodes.stacks import Stack
from rltask.values import fields, joining


def is_a(space: Any, *names: str) -> bool:
    """Says whether a space is of any of these classes: by name, so Gymnasium's or gym's."""
    return any(cls.__name__ in names for cls in type(space).__mro__)


def choices_of(space: Any) -> tuple[Any, Any]:
    """Returns how many choices a Discrete or a MultiDiscrete space has, and where they start."""
    return space.nvec if hasattr(space, "nvec") else space.n, getattr(space, "start", 0)


def parts_of(space: Any) -> Mapping[Any, Any]:
    """Returns a Dict's spaces by key, or a Tuple's by index. Any other has none."""
    parts = getattr(space, "spaces", None) or ()
    return parts if isinstance(parts, Mapping) else dict(enumerate(parts))


def widest_bounds(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Returns those of a Box that takes every value of a dtype."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def with_declared_parts(space: Any, observation: Any) -> Any:
    """Returns a dict in which each declared part that is None has become flagged zeros."""
    declared = _filled(space, observation)
    given, whole = (fields.required("observations", o).as_row() for o in (observation, declared))
    return joining.completed(given, whole).copy_out(0)


def _filled(space: Any, observation: Any) -> Any:
    """Returns the observation with zeros for each part that the space declares and it lacks."""
    parts = getattr(space, "spaces", None)
    if not (isinstance(parts, Mapping) and isinstance(observation, Mapping)):
        return observation
    return {
        key: zeros(parts.get(key)) if part is None else _filled(parts.get(key), part)
        for key, part in observation.items()
    }


def zeros(space: Any) -> Any:
    """Returns a value of a space's structure and shapes, or None if it does not tell them."""
    parts = getattr(space, "spaces", None)
    if is_a(space, "Dict") and isinstance(parts, Mapping):
        return {key: zeros(part) for key, part in parts.items()}
    if is_a(space, "Tuple") and parts is not None:
        return tuple(map(zeros, parts))
    if is_a(space, "Text"):
        return ""
    shape, dtype = getattr(space, "shape", None), getattr(space, "dtype", None)
    return None if shape is None or dtype is None else np.zeros(shape, dtype)


def outline(space: Any) -> str | None:
    """Describes a space by its structure and sizes, alike in every process and package."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return f"Dict({', '.join(f'{k}={outline(parts[k])}' for k in sorted(parts, key=str))})"
    if isinstance(parts, list | tuple):
        return f"Tuple({', '.join(str(outline(part)) for part in parts)})"
    if is_a(space, "Discrete", "MultiDiscrete"):
        counts, start = map(np.array, choices_of(space))
        sizes = counts.tolist()
        return f"Discrete({sizes}, start={start.tolist()})" if start.any() else f"Discrete({sizes})"
    shape = getattr(space, "shape", None)
    return None if shape is None else f"Box{np.ravel(shape).tolist()}"


def stacked(space: Any, stack: Stack) -> Any:
    """Returns the space of stacks, in the classes of the given space's package."""
    import gymnasium

    k, axis = stack.k, stack.axis
    if is_a(space, "Dict"):
        return type(space)({key: stacked(part, stack) for key, part in space.spaces.items()})
    if is_a(space, "Tuple"):
        return type(space)([stacked(part, stack) for part in space.spaces])
    if is_a(space, "Box"):
        low, high = (np.stack([bound] * k, axis) for bound in (space.low, space.high))
        return type(space)(low, high, dtype=space.dtype)
    if is_a(space, "Discrete", "MultiDiscrete"):
        sizes, starts = np.broadcast_arrays(*choices_of(space))
        return gymnasium.spaces.MultiDiscrete(
            np.stack([sizes] * k, axis), start=np.stack([starts] * k, axis)
        )
    if is_a(space, "MultiBinary"):
        return type(space)([*space.shape, k] if axis else [k, *space.shape])
    return gymnasium.spaces.Tuple([space] * k) if isinstance(space, gymnasium.Space) else space
