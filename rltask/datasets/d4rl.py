"""Flat arrays of steps, cut into their episodes."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any, cast

import gin
import numpy as np

from rltask.checkpoint import StrPath
from rltask.checkpoint.files import paths
from rltask.datasets import array_files, boundaries, jumps, marks, minari_files, sizes
from rltask.datasets.cutting import add_steps, check_steps
from rltask.datasets.minari_in import from_minari
from rltask.errors import InvalidData
from rltask.replay import ReplayStore
from rltask.values import checks, fields, nest
from rltask.values.fields import Array, Field

_NEEDED = ("observations", "actions", "rewards", "terminals")
_OF_STEPS = ("observations", "actions", "rewards", "next_observations")
_NO_EXTRAS = (*_OF_STEPS, "terminals", "timeouts", "episode_terminals", "metadata")
_OTHER_NAMES = {
    "terminals": "terminals?|terminations?|terminateds?",
    "next_observations": "(next|new)obs(ervations?)?|obs(ervations?)?next|nextstates?",
}


@gin.configurable(module="rltask")
def from_d4rl(
    data: Mapping[str, Any] | StrPath = gin.REQUIRED,
    *,
    gamma: float = 0.99,
    infos: bool = True,
    max_episode_steps: int | None = None,
    seed: int | None = None,
) -> ReplayStore:
    """Returns a store with the episodes of N steps that lie end to end, all in epoch 0.

    It finds where they end, and then goes on as `from_steps` does.
    Without `next_observations` an episode lacks its final observation. After a terminal step,
    where nothing is bootstrapped, the one before stands in. Otherwise the last step is dropped,
    and its observation is the final one.

    Args:
        data: A dict, or an .npz or HDF5 file, of `observations`, `actions`, `rewards` and
            `terminals`, and optionally `timeouts` and `next_observations`. Each has N rows.
            Any other entry that marks episodes, such as `dones`, is used or refused.
        infos: Whether other entries of N rows become extras. Any others are left out.
        max_episode_steps: The time limit. So many rows after the last end are a timeout.
    """
    infos = checks.flag("infos", infos)
    limit = checks.optional_integer("max_episode_steps", max_episode_steps)
    if minari_files.data_folder(data):
        if limit:
            remedy = "a Minari data set says where its episodes end. Leave it out."
            raise checks.refuse("max_episode_steps", limit, remedy)
        return cast(ReplayStore, from_minari(data, gamma=gamma, infos=infos, seed=seed))
    store, file_size = ReplayStore(gamma=gamma, seed=seed), 0
    with sizes.fitting(data if isinstance(data, str | os.PathLike) else "The data"):
        if isinstance(data, str | os.PathLike):
            if paths.is_folder(data):
                raise checks.refuse("data", data, "that is a folder. Name an .npz or HDF5 file.")
            data, file_size = array_files.read(paths.resolve(data), _is_needed, infos)
        if not isinstance(data, Mapping):
            raise checks.refuse("data", data, "it must be a dict of arrays, or the path of one.")
        data = _renamed(_nested(data))
        steps = _steps(data)
        n, following = len(steps["rewards"].columns[0]), steps.get("next_observations")
        others = {k: v for k, v in data.items() if k not in (*_OF_STEPS, "terminals")}
        stops, terminated = boundaries.find(
            marks.flags("terminals", data["terminals"], n),
            list(marks.among(others | _checked_timeouts(data, n), n)),
            following and jumps.find(steps["observations"], following),
            limit,
        )
        if file_size:
            sizes.check_episodes(len(stops), file_size)
        extras = _of_length(n, {k: v for k, v in others.items() if infos and k not in _NO_EXTRAS})
        if kept := fields.split("extras", extras):
            steps["extras"] = kept
        add_steps(store, steps, stops, terminated)
    return store


def _is_needed(name: str) -> bool:
    group = name.partition("/")[0]
    is_renamed = any(re.fullmatch(own, marks.squashed(group)) for own in _OTHER_NAMES.values())
    return group in _OF_STEPS or is_renamed or marks.kind_of(name) is not None


def _renamed(data: dict[str, Any]) -> dict[str, Any]:
    """Takes Gymnasium's `terminations` for `terminals`, and so on, where those are missing."""
    for name, pattern in _OTHER_NAMES.items():
        for key in list(data):
            # Beside `states`, `next_states` follows those, and not the observations.
            is_pair = str(key).startswith("next_state") and key[len("next_") :] in data
            if (
                data.get(name) is None
                and re.fullmatch(pattern, marks.squashed(key))
                and not is_pair
            ):
                data[name] = data.pop(key)
    return data


def _checked_timeouts(data: Mapping[str, Any], n: int) -> dict[str, Array]:
    given = data.get("timeouts")
    return {} if given is None else {"timeouts": marks.flags("timeouts", given, n)}


def _steps(data: Mapping[str, Any]) -> dict[str, Field]:
    """Returns the fields of the steps, checked to have one row for each reward."""
    if missing := [name for name in _NEEDED if data.get(name) is None]:
        remedy = array_files.FLAT_ONLY
        if missing == ["terminals"]:
            remedy = "Set it on each step that terminates, and timeouts on any other last step."
        raise InvalidData(f"The data lacks {missing}. It has {checks.brief(list(data))}. {remedy}")
    rewards = np.atleast_1d(fields.as_array(data["rewards"], "rewards"))
    steps = {n: fields.required(n, data[n]) for n in _OF_STEPS if data.get(n) is not None}
    steps["rewards"] = fields.plain(rewards)
    check_steps(steps, len(rewards), "rewards")
    return steps


def _of_length(n: int, value: Any) -> Any:
    """Returns as much of a nest as is numbers with n rows, or None."""
    if isinstance(value, Mapping):
        parts = {key: _of_length(n, part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part is not None} or None
    with contextlib.suppress(InvalidData):
        return array if (array := fields.as_array(value, "")).shape[:1] == (n,) else None
    return None


def _nested(flat: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Returns the entries with each name such as "infos/qpos" as a dict within a dict."""
    groups: dict[str, Any] = {}
    for name, value in flat.items():
        group, slash, rest = str(name).partition("/")
        if slash and group not in flat:
            groups.setdefault(group, {})[rest] = value
    whole = {k: v for k, v in flat.items() if str(k).partition("/")[0] not in groups}
    if groups and depth + 1 == nest.MAX_DEPTH:
        raise InvalidData(f"The data has a name over {nest.MAX_DEPTH} levels deep. Rename it.")
    for name, value in whole.items():
        if isinstance(value, Mapping):
            nest.flatten(value, checks.brief(name))  # Refuses one that is too deep.
    return whole | {group: _nested(own, depth + 1) for group, own in groups.items()}
