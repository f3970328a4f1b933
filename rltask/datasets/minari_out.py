"""From a store to a Minari data set."""

import contextlib
import json
import shutil
import string
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltask import checks, envs, fields, joining, trajectory
from rltask.checkpoint import files
from rltask.datasets.minari_ids import KEY, folder_of, import_minari
from rltask.errors import InvalidData, NotEnoughData
from rltask.fields import Field
from rltask.replay import ReplayStore
from rltask.task import RLTask
from rltask.trajectory import Trajectory

_SPACES = ("observation_space", "action_space")
_MADE_ANEW = {*_SPACES, "total_episodes", "total_steps", "data_format", "jpeg_encoding"}


def to_minari(store: ReplayStore | RLTask, dataset_id: str, *, env: Any = None) -> Any:
    """Writes every step to a new data set, whole or not at all. Returns its MinariDataset.

    Pixels are kept exactly. The pieces of a cut episode are joined, and one that is still open is
    truncated. The extras become the infos.

    Args:
        store: A store, or a task, whose environment is then the default `env`.
        env: An id or an environment, to take the spaces from. Without one they are those of the
            data set that the store came from, or else boxes of the steps' shapes and dtypes.
    """
    minari, folder = import_minari(), folder_of("dataset_id", dataset_id)
    if isinstance(store, RLTask):
        env = store._player.environment if env is None else env
        store = store.store
    if not isinstance(store, ReplayStore):
        raise checks.refuse("store", store, "it must be a ReplayStore or an RLTask.")
    if folder.exists():
        raise checks.refuse("dataset_id", dataset_id, f"{folder} is there already. Choose another.")
    if not (episodes := _episodes(store)):
        raise NotEnoughData("The store has no step to write. Collect or add some first.")
    saved = store.metadata.get(KEY) or {"about": "{}", "episodes": {}}
    about = json.loads(saved["about"]) | ({} if env is None else _about(minari, env))
    example = trajectory.record_of(episodes[0][0]).fields
    spaces = [
        _checked(
            name,
            example[name],
            about.get(space) and minari.serialization.deserialize_space(about[space]),
        )
        for name, space in zip(("observations", "actions"), _SPACES, strict=True)
    ]
    about = {
        k: set(v) if k.startswith("author") else v for k, v in about.items() if k not in _MADE_ANEW
    }
    about |= {"dataset_id": dataset_id, "minari_version": minari.__version__}
    with _staged(folder) as staging:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            staging / "data", *spaces, jpeg_encoding=False
        )
        storage.update_metadata(about)
        notes: list[dict[str, Any]] = []
        rests = (saved["episodes"].get(pieces[0].episode_id, {}) for pieces in episodes)
        buffers = (_buffer(*pair, notes) for pair in zip(episodes, rests, strict=True))
        storage.update_episodes(minari.data_collector.EpisodeBuffer(**own) for own in buffers)
        storage.update_episode_metadata(notes)
        namespace = dataset_id.rpartition("/")[0]
        if (
            namespace
            and not (folder.parent / minari.namespace.NAMESPACE_METADATA_FILENAME).exists()
        ):
            minari.namespace.create_namespace(namespace)
    return minari.load_dataset(dataset_id)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder, which Minari does not list, and names it once it is complete."""
    try:
        home = import_minari().storage.get_dataset_path().absolute()  # Its writer needs that.
        staging = Path(tempfile.mkdtemp(prefix=".rltask-", dir=home))
        try:
            (staging / "set").mkdir()
            yield staging / "set"
            (staging / "set").rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise files.failure(f"Cannot write {folder}", error) from error


def _episodes(store: ReplayStore) -> list[list[Trajectory]]:
    """Returns each episode's pieces. Where one is missing, the rest is another episode."""
    episodes: list[list[Trajectory]] = []
    unended: dict[tuple[int | None, int], list[Trajectory]] = {}  # By id, and next step's number.
    for piece in store.trajectories():
        if len(piece) > 1:
            pieces = unended.pop((piece.episode_id, piece.first_step), [])
            episodes += [] if pieces else [pieces]
            pieces.append(piece)
            unended[piece.episode_id, piece.first_step + len(piece) - 1] = pieces
    return episodes


def _about(minari: Any, env: Any) -> dict[str, str]:
    is_made = isinstance(env, envs.Environment)
    environment = env if is_made else envs.make(env, envs.Options())
    about = {}
    for name in _SPACES:
        with contextlib.suppress(NotImplementedError):  # A space that Minari has no form for.
            about[name] = minari.serialization.serialize_space(getattr(environment, name))
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        about["env_spec"] = environment.env.spec.to_json()
    if not is_made and envs.can_make(env):
        environment.close()
    return about


def _checked(name: str, field: Field, space: Any) -> Any:
    """Returns a space for a field: the one that is given, if the field fits it."""
    if space is None:
        return _space_of(_plain(field.as_nest()))
    zeros = fields.split(name, envs.spaces.zeros(space))
    ours = fields.required(name, _plain(field.as_nest()))
    if (
        zeros is None
        or zeros.structure != ours.structure
        or any(
            zero.shape != column.shape[1:]
            for zero, column in zip(zeros.columns, ours.columns, strict=True)
        )
    ):
        raise InvalidData(
            f"The {name}, of shapes {[c.shape[1:] for c in ours.columns]}, do not fit the space "
            f"{space}. Give the right env, or a store without one."
        )
    return space


def _plain(value: Any) -> Any:
    """Returns a nest in the types that Minari writes."""
    if isinstance(value, Mapping):
        parts = {str(key): _plain(part) for key, part in value.items() if part is not None}
        if bad := [key for key in parts if "/" in key or key in ("", ".")]:
            raise InvalidData(f"Minari cannot keep the key {bad[0]!r}. Rename it.")
        return parts
    if isinstance(value, tuple):
        return tuple(_plain(part) for part in value if part is not None)
    if value.dtype.kind in "biuf":
        return value
    if not all(isinstance(item, str) for item in value):
        raise InvalidData(
            f"Minari keeps real numbers and one text to a step, but not {checks.brief(value[0])}."
        )
    return value.tolist()


def _space_of(value: Any) -> Any:
    from gymnasium import spaces

    if isinstance(value, dict):
        return spaces.Dict({key: _space_of(part) for key, part in value.items()})
    if isinstance(value, tuple):
        return spaces.Tuple(map(_space_of, value))
    if isinstance(value, list):
        return spaces.Text(2**16, min_length=0, charset=string.printable)
    kind, shape = value.dtype.kind, value.shape[1:]
    low, high = (0, 1) if kind == "b" else (-np.inf, np.inf)
    if kind in "iu":
        low, high = np.iinfo(value.dtype).min, np.iinfo(value.dtype).max
    return spaces.Box(low, high, shape, value.dtype)


def _buffer(
    pieces: Sequence[Trajectory], rest: dict[str, Any], notes: list[dict[str, Any]]
) -> dict[str, Any]:
    """Returns an EpisodeBuffer's arguments, and adds the episode's other metadata to `notes`."""
    records, last = [trajectory.record_of(piece) for piece in pieces], pieces[-1]

    def joined(name: str) -> Field:
        held = [record.fields[name].rows(0, record.steps) for record in records]
        final = records[-1].fields[name].rows(records[-1].steps, records[-1].steps + 1)
        return joining.concatenated(name, [*held, final])

    rewards, first = joined("rewards").columns[0], pieces[0].first_step
    is_whole = rest.get("steps") == len(rewards)
    if (exact := rest.get("rewards")) is not None:
        rewards = exact[first : first + len(rewards)] if len(exact) else rewards.astype(exact.dtype)
    flags = np.zeros((2, len(rewards)), bool)
    flags[:, -1] = rest["ending"] if is_whole else (last.terminated, not last.terminated)
    infos: Any = {} if rest.get("has_infos") else None
    if "extras" in records[0].fields:
        extras = joined("extras")
        infos = _plain(_with_first_info(extras, rest if is_whole else {}))
    own = dict(rest["notes"]) if is_whole else {}
    notes.append(own)
    return {
        "seed": own.pop("seed", None),
        "options": own.pop("options", None),
        "observations": _plain(joined("observations").as_nest()),
        "actions": _plain(joined("actions").as_nest()),
        "rewards": rewards,
        "terminations": flags[0],
        "truncations": flags[1],
        "infos": infos,
    }


def _with_first_info(extras: Field, rest: dict[str, Any]) -> Any:
    """Minari has an info for the reset too. It is zero unless the data set had one."""
    if rest and rest["first_info"] is None:
        return extras.as_nest()
    first = [np.zeros((1, *column.shape[1:]), column.dtype) for column in extras.columns]
    if rest:
        first = [fields.as_leaf(leaf, "infos") for leaf in rest["first_info"]]
    return joining.concatenated("extras", [Field(extras.structure, tuple(first)), extras]).as_nest()
