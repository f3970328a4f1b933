"""Whether stored steps fit the environment, so that a network reads them as it does its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rltask.envs.spaces import choices_of, is_a, parts_of
from rltask.episodes.trajectory import record_of
from rltask.errors import InvalidData
from rltask.learners import networks
from rltask.replay import ReplayStore
from rltask.samplers import Passes
from rltask.task import RLTask, player_of
from rltask.values import checks, joining, nest

_OVERSTEP = 10  # Given values that lie so many ranges beyond a Box are on another scale.
_OWN = "stored steps"


def check_whole(task: RLTask) -> None:
    """Refuses, for an offline learner, a task that its cap has left with only part of its data."""
    cap, is_given = task.max_replay_steps, player_of(task).has_foreign_steps
    if is_given and task.store.n_steps == cap and not task.n_interactions():
        oldest = task.store.transitions(1, sampler=Passes(shuffle=False), fields=[], seed=0)
        if next(oldest).keys.tolist() != [[1, 0]]:  # That of the first step that a store took.
            remedy = (
                "the data set is longer, so offline it would learn from its last steps alone. "
                "Bind RLTask.max_replay_steps = None."
            )
            raise checks.refuse("max_replay_steps", cap, remedy)


class DataCheck:
    """Checks all that a task and its demonstrations hold when it is made, and then each batch."""

    def __init__(self, task: RLTask, given: ReplayStore | None = None) -> None:
        self._task, converter = task, task.timestep_to_np
        self._is_foreign = given is not None or player_of(task).has_foreign_steps
        played = task.play(lambda _: (task.action_space.sample(), None), max_steps=1)
        self.example = networks.numeric(played[:1].to_np(converter))  # One step, with a batch axis.
        # Converted observations need not lie in the environment's space.
        self._spaces = {
            "observations": None if converter else task.observation_space,
            "actions": task.action_space,
        }
        for store, whose in ((task.store, _OWN), (given, "demonstrations")):
            if converter is None and store is not None:
                self._check_store(store, whose)

    def _check_store(self, store: ReplayStore, whose: str) -> None:
        self._whose = whose
        single = self._spaces | {
            "observations": player_of(self._task).environment.observation_space
        }
        for trajectory in store.trajectories():
            held = record_of(trajectory).fields
            for name in single.keys() & held.keys():
                for path, space, values, _ in _parts(name, single[name], held[name].as_nest()):
                    self._check_values(path, space, values)

    def __call__(self, batch: Any, whose: str = _OWN) -> None:
        """Takes a batch without text."""
        self._whose = whose
        for name, whole in self._spaces.items():
            given = getattr(batch, name), getattr(self.example, name)
            for path, space, values, own in _parts(name, whole, *given):
                if own is None or values.shape[batch.mask.ndim :] != own.shape[1:]:
                    theirs = "no such part" if own is None else f"the shape {own.shape[1:]}"
                    shape = values.shape[batch.mask.ndim :]
                    problem = f"has the shape {shape}, and the environment's has {theirs}"
                    raise self._refusal(
                        path, problem, "Name the data's environment as env, or reshape the data."
                    )
                is_pixels = [networks.is_pixels(space, x) for x in (values, own)]
                if name == "observations" and is_pixels[0] != is_pixels[1]:
                    problem = f"is {values.dtype}, and the environment's is {own.dtype}"
                    raise self._refusal(
                        path, problem, "Give both one dtype: uint8 is divided by 255."
                    )
                self._check_values(path, space, values, batch.mask)

    def _check_values(self, path: str, space: Any, values: Any, mask: Any = None) -> None:
        """Refuses values that a network would misread, but not those just beyond a float Box."""
        if values.dtype.hasobject:
            return
        if is_a(space, "Discrete") or (
            is_a(space, "MultiDiscrete") and values.shape[-space.nvec.ndim :] == space.shape
        ):
            counts, low = choices_of(space)
            is_bad = (values < low) | (values >= low + counts)
            is_bad |= values.dtype.kind == "f" and values % 1 != 0
            remedy = "Correct the data, or declare the space that it has."
        elif networks.is_pixels(space, values) and not joining.holds(np.dtype(np.uint8), values):
            is_bad = ~np.isin(values, np.arange(256))
            remedy = "Give pixels from 0 to 255, which are then divided, or declare a float space."
        elif values.dtype.kind == "f" and mask is None:  # Later ones end the run as divergence.
            is_bad, remedy = ~np.isfinite(values), "Scale or mend the data, or declare its space."
            if self._is_foreign and is_a(space, "Box") and values.shape[1:] == space.shape:
                low, high = (
                    np.clip(x.astype(float), -1e300, 1e300) for x in (space.low, space.high)
                )
                is_bad |= (low < high) & (
                    abs(values - values.clip(low, high)) > _OVERSTEP * (high - low)
                )
        else:
            return
        if is_bad.any() and len(
            bad := values[is_bad] if mask is None else values[mask > 0][is_bad[mask > 0]]
        ):
            raise self._refusal(path, f"has the value {bad[0]:g}, which is not in {space}", remedy)

    def _refusal(self, path: str, problem: str, remedy: str) -> InvalidData:
        return InvalidData(
            f"In the {self._whose} for {self._task.env_name}, {path} {problem}. {remedy}"
        )


def _parts(path: str, space: Any, values: Any, own: Any = None) -> Iterator[tuple[Any, ...]]:
    """Yields each leaf's path, space and values, and the same leaf of another nest or None."""
    if nest.is_dataclass(values):
        values = networks.numeric(values)
    if not isinstance(values, Mapping | tuple):
        if values is not None:
            yield path, space, values, own if hasattr(own, "shape") else None
        return
    spaces, others = parts_of(space), _by_key(own)
    for key, part in _by_key(values).items():
        yield from _parts(f"{path}/{key}", spaces.get(key), part, others.get(key))


def _by_key(parts: Any) -> Mapping[Any, Any]:
    if isinstance(parts, tuple):
        return dict(enumerate(parts))
    return parts if isinstance(parts, Mapping) else {}
