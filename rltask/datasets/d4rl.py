"""Flat arrays of steps, cut into their episodes."""

import contextlib
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import gin
import numpy as np

from rltask import checks, fields, joining
from rltask.checkpoint import StrPath, paths
from rltask.errors import Error, InvalidData, InvalidFile, MissingExtra, MissingFile
from rltask.fields import Array, Field
from rltask.replay import ReplayStore
from rltask.store import memory
from rltask.trajectory import Trajectory

SUFFIXES = (".npz", ".h5", ".hdf5")

_NEEDED = ("observations", "actions", "rewards", "terminals")
_KNOWN = (*_NEEDED, "timeouts", "next_observations")


@gin.configurable(module="rltask")
def from_d4rl(
    data: Mapping[str, Any] | StrPath = gin.REQUIRED,
    *,
    gamma: float = 0.99,
    infos: bool = True,
    seed: int | None = None,
) -> ReplayStore:
    """Returns a store with the episodes of N steps that lie end to end, all in epoch 0.

    Without `next_observations` an episode lacks its final observation. After a terminal step,
    where nothing is bootstrapped, the one before stands in. Otherwise the last step is dropped,
    and its observation is the final one.

    Args:
        data: A dict, or an .npz or HDF5 file, of `observations`, `actions`, `rewards` and
            `terminals`, and optionally `timeouts` and `next_observations`. Each has N rows.
        infos: Whether other entries of N rows become extras. Any others are left out.
    """
    store = ReplayStore(gamma=gamma, seed=seed)
    if isinstance(data, str | os.PathLike):
        data = _read(data)
    if not isinstance(data, Mapping):
        raise checks.refuse("data", data, "it must be a dict of arrays, or the path of one.")
    data = _nested(data)
    if missing := [name for name in _NEEDED if data.get(name) is None]:
        raise InvalidData(f"The data lacks {missing}. It has {checks.brief(list(data))}.")
    given = {n: fields.required(n, data[n]) for n in _KNOWN if data.get(n) is not None}
    n = given["rewards"].columns[0].size
    for name, field in given.items():
        for path, column in zip(field.structure.paths(name), field.columns, strict=True):
            is_flat = name in ("rewards", "terminals", "timeouts")
            if column.shape[:1] != (n,) or (is_flat and column.size != n):
                raise InvalidData(f"{path} has shape {column.shape}, but there are {n} rewards.")
    rewards = fields.as_float32("rewards", given["rewards"].columns[0].reshape(n))
    terminals, ends = _flags(given, "terminals", n), _flags(given, "timeouts", n)
    observations, following = given["observations"], given.get("next_observations")
    if following:  # Some data sets drop the step at a time limit, and so its flag.
        shapes = [(f.structure, [c.shape for c in f.columns]) for f in (following, observations)]
        if shapes[0] != shapes[1]:
            raise InvalidData(
                f"next_observations has shapes {shapes[0][1]} and observations {shapes[1][1]}, "
                "but both must have the same structure and shapes."
            )
        ends[:-1] |= _differ(observations.rows(1, n), following.rows(0, n - 1))
    ends[-1:] = True
    others = {name: value for name, value in data.items() if name not in (*_KNOWN, "metadata")}
    extras = _of_length(n, others) if checks.flag("infos", infos) else None
    kept, start = fields.split("extras", extras), 0
    for stop in (np.flatnonzero(ends | terminals) + 1).tolist():
        is_terminal = bool(terminals[stop - 1])
        end = stop if following or is_terminal else stop - 1
        seen = [observations.rows(start, end), (following or observations).rows(stop - 1, stop)]
        if end > start:
            episode = Trajectory.from_arrays(
                joining.concatenated("observations", seen).as_nest(),
                given["actions"].rows(start, end).as_nest(),
                rewards[start:end],
                extras=kept and kept.rows(start, end).as_nest(),
                terminated=is_terminal,
                truncated=not is_terminal,
            )
            store.add(episode)
        start = stop
    return store


def _flags(given: dict[str, Field], name: str, n: int) -> Array:
    values = given[name].columns[0].reshape(n) if name in given else np.zeros(n)
    if values.dtype.hasobject or not np.isin(values, (0, 1)).all():
        raise InvalidData(f"{name} is {checks.brief(values)}, but it must hold only 0 and 1.")
    return values.astype(bool)


def _differ(first: Field, second: Field) -> Array:
    """Says for each row whether any value differs. NaN equals NaN."""
    differ = np.zeros(len(first.columns[0]), bool)
    for a, b in zip(first.columns, second.columns, strict=True):
        differ |= ((a != b) & ((a == a) | (b == b))).any(axis=tuple(range(1, a.ndim)))
    return differ


def _of_length(n: int, value: Any) -> Any:
    """Returns as much of a nest as is numbers with n rows, or None."""
    if isinstance(value, Mapping):
        parts = {key: _of_length(n, part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part is not None} or None
    with contextlib.suppress(InvalidData):
        return array if (array := fields.as_array(value, "")).shape[:1] == (n,) else None
    return None


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A name such as "infos/qpos" becomes a dict within a dict."""
    groups: dict[str, Any] = {}
    for name, value in flat.items():
        group, slash, rest = str(name).partition("/")
        if slash and group not in flat:
            groups.setdefault(group, {})[rest] = value
    whole = {k: v for k, v in flat.items() if str(k).partition("/")[0] not in groups}
    return whole | {group: _nested(own) for group, own in groups.items()}


def _read(path: StrPath) -> dict[str, Array]:
    if not (source := paths.resolve(path)).exists():
        raise MissingFile(f"{source} is missing. Give the path of an .npz or HDF5 file.")
    with source.reading() as file:
        try:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            return (_from_npz if is_zip else _from_hdf5)(file)
        except Error:
            raise
        except Exception as error:  # Neither reader documents a closed list.
            raise InvalidFile(
                f"{source} cannot be read as an .npz or HDF5 file of numbers: {error}."
            ) from None


def _from_npz(file: Any) -> dict[str, Array]:
    memory.check_room(sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    file.seek(0)
    with np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _from_hdf5(file: Any) -> dict[str, Array]:
    try:
        import h5py
    except ImportError:
        raise MissingExtra.of("minari", "Reading HDF5") from None
    found = {}

    def note(name: str, item: Any) -> None:
        is_own = isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual)
        if is_own and fields.is_numeric(item.dtype):
            found[name] = item

    with h5py.File(file, "r") as opened:
        opened.visititems(note)
        memory.check_room(sum(item.nbytes for item in found.values()))
        return {name: item[()] for name, item in found.items()}
