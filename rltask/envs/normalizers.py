"""The running statistics of Gymnasium's and gym's normalising wrappers."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_NAMES = ("obs_rms", "return_rms")
_MOMENTS = ("mean", "var", "count")
# What NormalizeReward carries from step to step: for one environment, and for a vector.
_RUNNING = "discounted_reward", "accumulated_reward", "_prev_dones"

Statistics = dict[str, list[list[Any]]]  # For each name, the numbers of each wrapper that has it.


class _Layer:
    """An attribute of a wrapper in this process."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self._wrapper, self.name = wrapper, name

    def get(self) -> Any:
        return getattr(self._wrapper, self.name)

    def set(self, value: Any) -> None:
        setattr(self._wrapper, self.name, value)


class _InWorkers:
    """An attribute of the wrappers in an AsyncVectorEnv's processes, as it was last fetched.

    A save may come in the middle of a step, or after `close`, when those cannot be asked.
    """

    def __init__(self, vector: Any, name: str) -> None:
        self._vector, self.name = vector, name
        self.fetch()

    def fetch(self) -> None:
        self._values = list(self._vector.get_attr(self.name))

    def get(self) -> Any:
        return self._values

    def set(self, value: Any) -> None:
        self._vector.set_attr(self.name, value)
        self._values = value


class _Frozen:
    def update(self, _: Any) -> None:
        """Ignores a batch, so that evaluation does not move the statistics."""


def _places(env: Any) -> Iterator[_Layer | _InWorkers]:
    """Yields the outermost first."""
    seen = set()
    while hasattr(env, "__dict__") and id(env) not in seen:
        seen.add(id(env))
        own = vars(env)
        names = [name for name in _NAMES if all(hasattr(own.get(name), m) for m in _MOMENTS)]
        names += [name for name in _RUNNING if name in own] * ("return_rms" in names)
        yield from (_Layer(env, name) for name in names)
        if "parent_pipes" in own:  # An AsyncVectorEnv.
            asked = (*_NAMES, _RUNNING[0])
            held = [name for name in asked if all(env.call("has_wrapper_attr", name))]
            yield from (_InWorkers(env, name) for name in held if set(held) & set(_NAMES))
        env = own.get("env")


class Normalizers:
    """The statistics of some environments' wrappers, in order. A SyncVectorEnv's own follow it."""

    def __init__(self, envs: Iterable[Any]) -> None:
        self._places: list[_Layer | _InWorkers] = []
        for env in envs:
            inner = getattr(getattr(env, "unwrapped", None), "__dict__", {}).get("envs")
            for each in [env, *(inner if isinstance(inner, list) else ())]:
                self._places += _places(each)
        self._in_workers = [place for place in self._places if isinstance(place, _InWorkers)]

    def fetch(self) -> None:
        """Copies the statistics from worker processes. Call it after their steps."""
        for place in self._in_workers:
            place.fetch()

    def read(self) -> Statistics:
        """Returns a copy of the statistics."""
        found: Statistics = {}
        for place in self._places:
            values = place.get() if isinstance(place, _InWorkers) else [place.get()]
            found.setdefault(place.name, []).extend(_numbers(place.name, v) for v in values)
        return found

    def fits(self, saved: Statistics) -> bool:
        shapes = [
            {
                name: {np.shape(own[0]) for own in values}
                for name, values in each.items()
                if name in _NAMES
            }
            for each in (self.read(), saved)
        ]
        return shapes[0] == shapes[1]

    def write(self, saved: Statistics, freeze: bool = False) -> None:
        """Takes statistics that fit. If they are of fewer environments, they repeat."""
        sources = {name: itertools.cycle(values) for name, values in saved.items()}

        def made(name: str, old: Any) -> Any:
            if name not in sources:
                return old
            numbers = copy.deepcopy(next(sources[name]))
            if name in _RUNNING:  # A vector's fits only one of the same size.
                return numbers[0] if np.size(numbers[0]) == np.size(old) else old
            new = _Frozen() if freeze else copy.copy(old)
            vars(new).update(zip(_MOMENTS, numbers, strict=True))
            return new

        for place in self._places:
            old, is_many = place.get(), isinstance(place, _InWorkers)
            place.set([made(place.name, own) for own in old] if is_many else made(place.name, old))

    @contextlib.contextmanager
    def frozen_at(self, statistics: Statistics) -> Iterator[None]:
        """Has the wrappers use these and learn nothing, and then gives them back their own."""
        before = [place.get() for place in self._places]
        try:
            self.write(statistics, freeze=True)
            yield
        finally:
            for place, own in zip(self._places, before, strict=True):
                place.set(own)


def _numbers(name: str, value: Any) -> list[Any]:
    moments = [value] if name in _RUNNING else [getattr(value, m) for m in _MOMENTS]
    return copy.deepcopy(moments)
