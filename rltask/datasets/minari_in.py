"""From a Minari data set to a store."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import gin
import numpy as np

from rltask import checks, nest
from rltask.datasets.minari_ids import KEY, folder_of, import_minari
from rltask.errors import Error, InvalidData, InvalidFile
from rltask.replay import ReplayStore
from rltask.trajectory import Trajectory


@gin.configurable(module="rltask")
def from_minari(
    dataset: Any = gin.REQUIRED,
    *,
    gamma: float = 0.99,
    infos: bool = True,
    seed: int | None = None,
) -> ReplayStore:
    """Returns a store with a data set's episodes in epoch 0. `to_minari` gives it back equal.

    Args:
        dataset: The id of one that is on this machine, or a MinariDataset.
        infos: Whether the info that follows each step becomes its extras.
    """
    store, infos = ReplayStore(gamma=gamma, seed=seed), checks.flag("infos", infos)
    minari = import_minari()
    name = dataset.id if isinstance(dataset, minari.MinariDataset) else dataset
    with _blaming(name):
        dataset = _opened(minari, name) if name is dataset else dataset
        about = dataset.storage.read_raw_metadata(dataset.storage.data_path)
        about["observation_space"], about["action_space"] = map(
            minari.serialization.serialize_space, (dataset.observation_space, dataset.action_space)
        )
        rest, storage = {}, store._engine.storage
        notes = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
        for episode, note in zip(dataset.iterate_episodes(), notes, strict=True):
            try:
                trajectory, own = _converted(episode, infos)
                own["notes"] = {k: v for k, v in note.items() if k not in ("id", "total_steps")}
                rest[storage.next_id] = own
                store.add(trajectory)
            except InvalidData as error:
                hint = " To leave the infos out, pass infos=False." * ("extras" in str(error))
                raise InvalidData(f"In episode {episode.id} of {name}, {error}{hint}") from None
    store.metadata[KEY] = {"about": json.dumps(about), "episodes": rest}
    return store


def _opened(minari: Any, dataset_id: str) -> Any:
    if not (folder := folder_of("dataset", dataset_id) / "data").is_dir():
        remedy = (
            f"there is none at {folder.parent}. Fetch it with `minari download {dataset_id}`, "
            f"write it with `rltask convert SAVED minari:{dataset_id}`, "
            "or set MINARI_DATASETS_PATH."
        )
        raise checks.refuse("dataset", dataset_id, remedy)
    about = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
    if not {"observation_space", "action_space"} <= about.keys():
        remedy = (
            "it lists no spaces, so Minari would run the environment's code that it names. "
            "If you trust it, pass minari.load_dataset(id)."
        )
        raise checks.refuse("dataset", dataset_id, remedy)
    return minari.load_dataset(dataset_id)


@contextlib.contextmanager
def _blaming(name: object) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Minari asserts, and its storage libraries raise what they like.
        raise InvalidFile(f"Minari cannot read {name}: {error!r}. Fetch it again.") from error


def _converted(episode: Any, with_infos: bool) -> tuple[Trajectory, dict[str, Any]]:
    """Returns the trajectory, and what else it takes to write the episode again."""
    rewards = np.asarray(episode.rewards)
    flags = [np.asarray(each) for each in (episode.terminations, episode.truncations)]
    if any(each[:-1].any() for each in flags):
        step = int(np.argmax(flags[0] | flags[1]))
        raise InvalidData(
            f"step {step} is terminated or truncated, yet more follow. Split it there."
        )
    own: dict[str, Any] = {"steps": len(rewards), "ending": [bool(f[-1:].any()) for f in flags]}
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(rewards.astype(np.float32), rewards)
    own["rewards"] = rewards[:0] if is_exact else rewards  # Their dtype, or all of them.
    extras, own["first_info"] = None, None
    if with_infos and isinstance(episode.infos, Mapping):
        structure, leaves = nest.flatten(episode.infos, "infos")
        leaves = [_as_text(np.asarray(leaf)) for leaf in leaves]
        has_first = all(leaf.shape[:1] == (len(rewards) + 1,) for leaf in leaves)
        extras = structure.build(leaf[1:] if has_first else leaf for leaf in leaves)
        if has_first:
            own["first_info"] = [
                leaf[:1].tolist() if leaf.dtype.kind in "OU" else leaf[:1].copy() for leaf in leaves
            ]
        own["has_infos"] = True
    trajectory = Trajectory.from_arrays(
        episode.observations,
        episode.actions,
        rewards,
        extras=extras,
        terminated=own["ending"][0],
        truncated=own["ending"][1],
    )
    return trajectory, own


def _as_text(leaf: Any) -> Any:
    """HDF5 gives an info's text back as bytes."""
    if leaf.dtype.kind not in "OS" or not all(isinstance(item, bytes) for item in leaf.flat):
        return leaf
    return np.array([item.decode() for item in leaf.flat], object).reshape(leaf.shape)
