"""TimeStep, and running a user's `timestep_to_np` over a trajectory."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rltask.errors import InvalidData
from rltask.values import cells, checks, fields, joining
from rltask.values.fields import Field, Fields


class TimeStep(NamedTuple):
    """One position of a trajectory. The episode's final position has no action or reward."""

    observation: Any
    action: Any = None
    reward: Any = None
    dist_inputs: Any = None
    discounted_return: Any = None


Step = TypeVar("Step")
TimestepToNp = Callable[[TimeStep], tuple[Any, Any, Any, Any, Any]]


class TimeSteps(Sequence[Step]):
    """A read-only sequence that makes an item only when asked, which is cheap in a long episode."""

    def __init__(self, length: Callable[[], int], at: Callable[[int], Step]) -> None:
        self._length, self._at = length, at

    def __len__(self) -> int:
        return self._length()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return list(map(self._at, range(len(self))[key]))
        return self._at(key)


class WholeConverter(abc.ABC):
    """Stands in for a `timestep_to_np` of another form, and converts a trajectory at a time."""

    @abc.abstractmethod
    def __call__(self, trajectory: Any) -> Fields: ...


def converted(timesteps: Iterable[TimeStep], raw: Fields, converter: TimestepToNp) -> Fields:
    """Returns the fields that the converter makes of timesteps that were read from `raw`."""
    checks.function("timestep_to_np", converter, "timestep -> five values")
    held: Fields = {}
    positions = steps = 0
    for t, timestep in enumerate(timesteps):
        if timestep.action is None:
            values = _convert_final(timestep, raw, converter)[:1]
        else:
            values, steps = _five(converter(timestep)), t + 1
        step: dict[str, Field | None] = {}
        for name, value in zip(fields.NAMES, values, strict=False):
            if name == "observations":
                step[name] = fields.required(name, value)
            elif value is None or (name == "returns" and timestep.discounted_return is None):
                step[name] = None
            elif name in ("rewards", "returns"):
                step[name] = fields.plain(fields.as_float32(name, value))
            else:
                step[name] = fields.split(name, value)
        held |= joining.with_step(held, step, t, t)
        positions = t + 1
    rows = dict.fromkeys(held, steps) | {"observations": positions}
    return {name: field.rows(0, rows[name]) for name, field in held.items()}


def _convert_final(timestep: TimeStep, raw: Fields, converter: TimestepToNp) -> list[Any]:
    try:
        result = converter(timestep)
    except (TypeError, ValueError, AttributeError, IndexError):
        # Trax's streams convert a final position only on request, so a converter written for
        # them may well compute with the action or the reward. Only its observation is kept.
        zeros = {
            name: field.structure.build(
                cells.shown(np.zeros(c.shape[1:], c.dtype)[()]) for c in field.columns
            )
            for name, field in raw.items()
        }
        action, zero = zeros.get("actions", 0), np.float32(0)
        result = converter(TimeStep(timestep[0], action, zero, zeros.get("dist_inputs"), zero))
    return _five(result)


def _five(result: Any) -> list[Any]:
    if isinstance(result, TimeStep):  # Its reward comes before its dist_inputs, so go by name.
        observation, action, reward, dist_inputs, discounted_return = result
        result = observation, action, dist_inputs, reward, discounted_return
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise InvalidData(
            f"timestep_to_np returned {checks.brief(result)}, but it must return "
            "(observation, action, dist_inputs, reward, return)."
        )
    return [unboxed(value) for value in result]


def unboxed(value: Any) -> Any:
    """Returns what np.array has boxed as an object, as converters in Trax's style do to None."""
    is_boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 0
    return value.item() if is_boxed else value
