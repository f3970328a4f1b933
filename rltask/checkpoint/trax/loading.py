"""Loading Trax's saves: a header, and a gzipped list of trajectories for each epoch."""

import contextlib
import gzip
import os
import pickle
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rltask.checkpoint.files import file as files
from rltask.checkpoint.format import manifest, parts, upgrade
from rltask.checkpoint.trax import unpickling
from rltask.checkpoint.trax.unpickling import Budget, Call, Refused
from rltask.checkpoint.trax.values import built
from rltask.episodes import trajectory, trax_masks
from rltask.episodes.trajectory import OPEN, TERMINATED, TRUNCATED, Record, Trajectory
from rltask.errors import CheckpointError, InvalidFile
from rltask.store import Store, truncate_at
from rltask.values import checks, fields, generators

_GZIP = b"\x1f\x8b"
_UNREADABLE = EOFError, gzip.BadGzipFile, pickle.UnpicklingError, struct.error, zlib.error
_DAMAGE = manifest.NONSENSE + _UNREADABLE


class _Step(NamedTuple):
    observation: Any
    action: Any
    reward: Any
    dist_inputs: Any
    return_: Any
    extras: Any = None


def load(path: files.File, seed: int = 0) -> Store:
    """Returns a store of what Trax saved, which has no seed and no limit on epochs."""
    budget = Budget()
    with _opened(path, "is not a saved task, of rltask's or of Trax's") as file:
        if path.begins_with(_GZIP):
            raise Refused(f"it is at most one epoch of a task. Give its {files.TRAX_FILE}")
        header = built(unpickling.load(file, budget), budget)
        if not isinstance(header, dict) or "all_epochs" not in header:
            raise ValueError("it lists no epochs")
        gamma = checks.fraction("gamma", header["gamma"])
        state: dict[str, Any] = {
            **upgrade.TASK,
            "env_name": "an environment of Trax's",
            "env_id": None,
            "max_steps": checks.optional_integer("max_steps", header["max_steps"]),
            "seed": seed,
            **{k: checks.integer(k, header[k], 0) for k in ("n_trajectories", "n_interactions")},
            "generators": [g.bit_generator.state for g in generators.for_playing(seed)],
        }
        epochs = sorted({checks.integer("epoch", epoch, 0) for epoch in header["all_epochs"]})
    store = Store(gamma, None, None, None, generators.seeded(seed))
    stem, suffix = os.path.splitext(path.name)
    episodes = _Episodes(store, state["max_steps"])
    for epoch in epochs:
        with _opened(path.beside(f"{stem}_epoch{epoch}{suffix}"), "is damaged") as file:
            if records := [episodes.placed(*read) for read in _read_epoch(file, gamma)]:
                store.write(epoch, records)
    store.saved_task = state | {"guessed_below": store.new_episode_id(0)}
    return store


def apply_time_limits(store: Store, limits: Iterable[int | None]) -> None:
    """Truncates those of a loaded store's episodes from Trax that ended at one of these lengths.

    Trax did not record why an episode ended, and only a task knows its environment's limit.
    """
    state = store.saved_task
    if state and (guessed := checks.integer("guessed_below", state["guessed_below"], 0)):
        truncate_at(store, list(filter(None, limits)), below_id=guessed)


@contextlib.contextmanager
def _opened(path: files.File, verdict: str) -> Iterator[Any]:
    with parts.reading(path, is_bulk=True) as file:
        try:
            yield file
        except CheckpointError:
            raise
        except Refused as error:
            raise InvalidFile(f"{path} cannot be read: {error}.") from None
        except _DAMAGE as error:
            reason = str(error).rstrip(".")[:300] or "it ends early"
            raise InvalidFile(
                f"{path} {verdict}: {reason}. Check the path, or restore it."
            ) from None


def _read_epoch(file: Any, gamma: float) -> Iterator[tuple[Record, bool]]:
    """Yields each trajectory, and whether its episode ended."""
    budget = Budget()
    with gzip.open(file) as unzipped:
        listed = unpickling.load(unzipped, budget)
        if unzipped.read(1):  # Reading to the end also checks gzip's checksum.
            raise ValueError("more follows its trajectories")
    if type(listed) is not list:
        raise ValueError("it holds no list of trajectories")
    budget = Budget()
    for item in listed:
        state = _of_kind(item, "Trajectory").state
        read = _steps_of_141 if "_last_observation" in state else _steps_of_2020
        steps, last_observation, is_done = read(state, budget)
        yield _record(steps, last_observation, gamma), is_done and bool(steps)


def _of_kind(value: Any, kind: str) -> Call:
    if type(value) is not Call or value.kind != kind:
        raise ValueError(f"a {kind} is missing from its place")
    return value


def _steps_of_2020(state: Any, budget: Budget) -> tuple[list[_Step], Any, bool]:
    names = ("observation", "action", "reward", "dist_inputs", "discounted_return")
    states = (_of_kind(timestep, "_TimeStep").state for timestep in state["_timesteps"])
    *steps, last = (_Step(*built([each[name] for name in names], budget)) for each in states)
    return steps, last.observation, True


def _steps_of_141(state: Any, budget: Budget) -> tuple[list[_Step], Any, bool]:
    steps, is_done = [], False
    for timestep in state["_timesteps"]:
        if is_done:
            raise Refused("a trajectory in it goes on after `done`, so joins two episodes")
        *values, env_info, return_ = _of_kind(timestep, "TimeStepBatch").arguments
        given = [*values, *_of_kind(env_info, "EnvInfo").arguments, return_]
        observation, action, reward, done, mask, dist_inputs, *masks, return_ = built(given, budget)
        extras = trax_masks.as_extras(mask, *masks)
        steps.append(_Step(observation, action, reward, dist_inputs, return_, extras))
        is_done = fields.as_flag("done", done)
    return steps, built(state["_last_observation"], budget), is_done


def _record(steps: list[_Step], last_observation: Any, gamma: float) -> Record:
    observations = [*(step.observation for step in steps), last_observation]
    made = Trajectory(observations[0])
    for step, after in zip(steps, observations[1:], strict=True):
        made.extend(step.action, step.dist_inputs, step.reward, after, extras=step.extras)
    record = trajectory.record_of(made)
    returns = np.array([step.return_ for step in steps])
    if returns.dtype.kind != "f":  # None were calculated, or Trax 1.4.1 cut them to integers.
        rewards = record.fields["rewards"].columns[0]
        returns = trax_masks.discounted_returns(rewards, made.extras, gamma)
    record.fields["returns"] = fields.plain(
        fields.as_float32("returns", returns.reshape(len(steps)))
    )
    return record


class _Cut(NamedTuple):
    """Where an episode that has not ended stands."""

    observation: tuple[Any, ...]
    steps: int
    episode: int


class _Episodes:
    """Guesses which trajectories go on from the one before, and why each episode ended."""

    def __init__(self, store: Store, max_steps: int | None) -> None:
        self._store, self._max_steps = store, max_steps
        self._cut: _Cut | None = None

    def placed(self, record: Record, has_ended: bool) -> Record:
        first, last = (record.fields["observations"].row(t).columns for t in (0, record.steps))
        start, episode, cut = 0, None, self._cut
        if cut and all(map(np.array_equal, cut.observation, first)):
            start, episode = cut.steps, cut.episode
        self._cut = None
        if not has_ended:
            episode = episode or self._store.new_episode_id()
            self._cut = _Cut(last, start + record.steps, episode)
        is_at_limit = self._max_steps in (start + record.steps, record.steps)
        ending = OPEN if not has_ended else TRUNCATED if is_at_limit else TERMINATED
        return record._replace(ending=ending, first_step=start, episode_id=episode)
