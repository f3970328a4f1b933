"""Gymnasium's spaces as gym's, which are the only ones that Trax's agents take."""

from typing import Any

from rltask.envs.making import import_gym
from rltask.envs.spaces import is_a
from rltask.errors import InvalidData, MissingExtra


def as_gym(space: Any, seed: int) -> Any:
    """Returns a space of Gymnasium's as a seeded one of gym's, and any other as it is."""
    if not any(cls.__module__.startswith("gymnasium.") for cls in type(space).__mro__):
        return space
    try:
        gym = import_gym()
    except ImportError:
        raise MissingExtra.of("gym", "A space of rltask.compat") from None
    result = _translated(space, gym.spaces)
    result.seed(seed % 2**31)
    return result


def _translated(space: Any, spaces: Any) -> Any:
    if is_a(space, "Box"):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if is_a(space, "Discrete"):
        return spaces.Discrete(int(space.n), **{"start": int(space.start)} if space.start else {})
    if is_a(space, "MultiDiscrete") and not space.start.any():
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if is_a(space, "MultiBinary"):
        return spaces.MultiBinary(space.n)
    if is_a(space, "Tuple"):
        return spaces.Tuple([_translated(part, spaces) for part in space.spaces])
    if is_a(space, "Dict"):
        return spaces.Dict([(key, _translated(part, spaces)) for key, part in space.items()])
    raise InvalidData(
        f"The environment has the space {space}, which gym lacks. "
        "Wrap it so that its spaces are made of Box and Discrete."
    )
