"""From a store to a Minari data set."""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rltask import envs
from rltask.checkpoint.files import file as files
from rltask.datasets import minari_spaces
from rltask.datasets.derived import store_of
from rltask.datasets.minari_files import DISCOUNT, KEY, folder_of, import_minari
from rltask.datasets.minari_spaces import plain
from rltask.episodes import trajectory
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidData, NotEnoughData
from rltask.replay import ReplayStore, core_of
from rltask.store import WholeEpisodes
from rltask.task import RLTask, player_of
from rltask.values import cells, checks, fields, joining
from rltask.values.fields import Field

_SPACES = {"observation_space": "observations", "action_space": "actions"}
_OF_VECTORS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")  # make_vec's.
_MADE_ANEW = {*_SPACES, "total_episodes", "total_steps", "data_format", "jpeg_encoding"}


def to_minari(store: ReplayStore | RLTask, dataset_id: str, *, env: Any = None) -> Any:
    """Writes every step to a new data set, whole or not at all. Returns its MinariDataset.

    Pixels are kept exactly. The pieces of a cut episode are joined, and one that is still open is
    truncated. The extras and annotations become the infos.

    Args:
        store: A store, or a task, whose environment is then the default `env`.
        env: An id or an environment, to take the spaces from. Without one they are those of the
            data set that the store came from, or else boxes of the steps' shapes and dtypes.
            Values get their space's dtype. A box that does not hold them exactly is widened.
    """
    minari, folder = import_minari(), folder_of("dataset_id", dataset_id)
    if isinstance(store, RLTask):
        env = player_of(store).environment if env is None else env
    store = store_of(store)
    if folder.exists():
        raise checks.refuse("dataset_id", dataset_id, f"{folder} is there already. Choose another.")
    if not (episodes := list(WholeEpisodes(core_of(store)))):
        raise NotEnoughData("The store has no step to write. Collect or add some first.")
    saved = store.metadata.get(KEY) or {"about": "{}", "episodes": {}}
    about = json.loads(saved["about"]) | ({} if env is None else _about(minari, env))
    records = [trajectory.record_of(episode).fields for episode in episodes]
    # What came from a data set goes back as it was, even if that one strays from its spaces.
    is_as_read = env is None and all(each.episode_id in saved["episodes"] for each in episodes)
    spaces = {}
    for key, name in _SPACES.items():
        given = about.get(key) and minari.serialization.deserialize_space(about[key])
        spaces[name] = minari_spaces.checked(name, records[0][name], given)
        if given is not None and not is_as_read:
            values = [plain(record[name].as_nest()) for record in records]
            spaces[name] = minari_spaces.holding(name, given, values)
    about = {
        k: set(v) if k.startswith("author") else v for k, v in about.items() if k not in _MADE_ANEW
    }
    about |= {"dataset_id": dataset_id, "minari_version": minari.__version__}
    with _staged(folder) as staging:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            staging / "data", *spaces.values(), jpeg_encoding=False
        )
        storage.update_metadata(about)
        notes: list[dict[str, Any]] = []
        rests = (saved["episodes"].get(episode.episode_id, {}) for episode in episodes)
        buffers = (_buffer(*pair, notes) for pair in zip(episodes, rests, strict=True))
        if not is_as_read:
            buffers = (
                own | {name: minari_spaces.cast(space, own[name]) for name, space in spaces.items()}
                for own in buffers
            )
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


def _about(minari: Any, env: Any) -> dict[str, str]:
    is_made = isinstance(env, envs.Environment)
    environment = env if is_made else envs.make(env, envs.Options())
    about = {}
    for name in _SPACES:
        with contextlib.suppress(NotImplementedError):  # A space that Minari has no form for.
            about[name] = minari.serialization.serialize_space(getattr(environment, name))
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        about["env_spec"] = _single_spec(environment.env).to_json()
    if not is_made and envs.can_make(env):
        environment.close()
    return about


def _single_spec(env: Any) -> Any:
    """Returns the spec that makes one environment, or None if a vector has none with its spaces."""
    import gymnasium

    if not isinstance(env, gymnasium.vector.VectorEnv):
        return env.spec
    with contextlib.suppress(Exception):  # Whatever an environment raises when it is made so.
        spec = env.spec
        if spec is None or "wrappers" in spec.kwargs:
            spec = env.unwrapped.get_attr("spec")[0]  # type: ignore[attr-defined]
        kwargs = {k: v for k, v in spec.kwargs.items() if k not in _OF_VECTORS}
        limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
        spec = dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)
        with contextlib.closing(gymnasium.make(spec)) as single:
            if all(getattr(single, key) == getattr(env, f"single_{key}") for key in _SPACES):
                return spec
    return None


def _buffer(
    episode: Trajectory, rest: dict[str, Any], notes: list[dict[str, Any]]
) -> dict[str, Any]:
    """Returns an EpisodeBuffer's arguments, and adds the episode's other metadata to `notes`."""
    held = trajectory.record_of(episode).fields
    rewards, first = held["rewards"].columns[0], episode.first_step
    is_whole = rest.get("steps") == len(rewards)
    if (exact := rest.get("rewards")) is not None:
        rewards = exact[first : first + len(rewards)] if len(exact) else rewards.astype(exact.dtype)
    flags = np.zeros((2, len(rewards)), bool)
    flags[:, -1] = rest["ending"] if is_whole else (episode.terminated, not episode.terminated)
    infos: Any = {} if rest.get("has_infos") else None
    if "extras" in held:
        infos = plain(_with_first_info(held["extras"], rest if is_whole else {}))
    if "annotations" in held:
        infos = (infos or {}) | plain(_with_first_info(held["annotations"], {}))
    if fields.GAPS in held:
        if DISCOUNT in (infos := infos or {}):
            raise InvalidData(f"The extra {DISCOUNT!r} would hide the steps' discounts. Rename it.")
        infos[DISCOUNT] = np.append(1, 1 - held[fields.GAPS].columns[0])
    own = dict(rest["notes"]) if is_whole else {}
    notes.append(own)
    return {
        "seed": own.pop("seed", None),
        "options": own.pop("options", None),
        "observations": plain(held["observations"].as_nest()),
        "actions": plain(held["actions"].as_nest()),
        "rewards": rewards,
        "terminations": flags[0],
        "truncations": flags[1],
        "infos": infos,
    }


def _with_first_info(extras: Field, rest: dict[str, Any]) -> Any:
    """Returns the extras after a row for the reset: the data set's own, if any, or else zeros."""
    firsts = [cells.shown(np.zeros((1, *c.shape[1:]), c.dtype)) for c in extras.columns]
    if rest:  # None stands for a leaf that had no such row, or for all of them.
        firsts = rest["first_info"] or [None] * len(firsts)
    columns: list[fields.Array] = []
    for first, column in zip(firsts, extras.columns, strict=True):
        parts = [column] if first is None else [fields.as_leaf(first, "infos"), column]
        columns += joining.concatenated("extras", [*map(fields.plain, parts)]).columns
    return Field(extras.structure, tuple(columns)).as_nest()
