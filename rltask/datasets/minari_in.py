"""From a Minari data set to a store."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np

from rltask.datasets import array_files, marks, minari_files, sizes
from rltask.datasets.minari_files import KEY, folder_of, import_minari, is_id
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidData
from rltask.replay import ReplayStore, core_of
from rltask.values import checks, nest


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
        dataset: The id of one that is on this machine, the path of its folder or of its
            `main_data.hdf5`, or a MinariDataset.
        infos: Whether the info that follows each step becomes its extras.
    """
    store, infos = ReplayStore(gamma=gamma, seed=seed), checks.flag("infos", infos)
    minari = import_minari()
    name = dataset.id if isinstance(dataset, minari.MinariDataset) else dataset
    with sizes.fitting(name), array_files.blaming(name, "a Minari data set"):
        dataset = _opened(minari, name) if name is dataset else dataset
        minari_files.check_episodes(dataset)
        about = dataset.storage.read_raw_metadata(dataset.storage.data_path)
        about["observation_space"], about["action_space"] = map(
            minari.serialization.serialize_space, (dataset.observation_space, dataset.action_space)
        )
        rest = {}
        notes = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
        for episode, note in zip(dataset.iterate_episodes(), notes, strict=True):
            try:
                trajectory, own = _converted(episode, infos)
                own["notes"] = {k: v for k, v in note.items() if k not in ("id", "total_steps")}
                rest[core_of(store).new_episode_id(0)] = own  # The id that it is about to get.
                store.add(trajectory)
            except InvalidData as error:
                hint = " To leave the infos out, pass infos=False." * ("extras" in str(error))
                raise InvalidData(f"In episode {episode.id} of {name}, {error}{hint}") from None
    store.metadata[KEY] = {"about": json.dumps(about), "episodes": rest}
    return store


def _data_folder(given: Any) -> Path:
    """Returns the `data` folder of the data set with this id, or else at this path."""
    if is_id(given) and (folder := folder_of("dataset", given) / "data").is_dir():
        return folder
    if found := minari_files.data_folder(given):
        return found
    remedy = (
        "no Minari data set is there. Give an id such as 'namespace/name-v0', or the path of a "
        f"folder whose `data` holds {minari_files.ABOUT} beside the episodes."
    )
    if is_id(given):
        remedy = (
            f"there is none at {folder_of('dataset', given)}. Fetch it with `minari download "
            f"{given}`, write it with `rltask convert SAVED minari:{given}`, "
            "or set MINARI_DATASETS_PATH."
        )
    raise checks.refuse("dataset", given, remedy)


def _opened(minari: Any, given: Any) -> Any:
    about = minari_files.read_about(folder := _data_folder(given))
    if not (about.get("observation_space") and about.get("action_space")):
        remedy = (
            "it lists no spaces, so Minari would run the environment's code that it names. "
            "If you trust it, pass minari.load_dataset(id)."
        )
        raise checks.refuse("dataset", given, remedy)
    return minari.MinariDataset(folder.absolute())


def _converted(episode: Any, with_infos: bool) -> tuple[Trajectory, dict[str, Any]]:
    """Returns the trajectory, and what else it takes to write the episode again."""
    rewards = np.asarray(episode.rewards)
    rewards, n = rewards[:, 0] if rewards.shape[1:] == (1,) else rewards, len(rewards)
    flags = [marks.flags(key, getattr(episode, key), n) for key in ("terminations", "truncations")]
    if any(each[:-1].any() for each in flags):
        step = int(np.argmax(flags[0] | flags[1]))
        raise InvalidData(
            f"step {step} is terminated or truncated, yet more follow. Split it there."
        )
    own: dict[str, Any] = {"steps": n, "ending": [bool(f[-1:].any()) for f in flags]}
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(rewards.astype(np.float32), rewards)
    own["rewards"] = rewards[:0] if is_exact else rewards  # Their dtype, or all of them.
    extras, own["first_info"] = None, None
    infos = dict(episode.infos) if isinstance(episode.infos, Mapping) else None
    discounts = (
        infos.pop(minari_files.DISCOUNT)[1:] if infos and minari_files.DISCOUNT in infos else None
    )
    if with_infos and infos is not None:
        structure, leaves = nest.flatten(infos, "infos")
        leaves = [_as_text(np.asarray(leaf)) for leaf in leaves]
        for path, leaf in zip(structure.paths("infos"), leaves, strict=True):
            if leaf.shape[:1] not in ((n,), (n + 1,)):
                raise InvalidData(
                    f"{path} has shape {leaf.shape}, but extras of {n} steps need {n} rows, "
                    "or one more for the reset."
                )
        extras = structure.build(leaf[len(leaf) - n :] for leaf in leaves)
        own["first_info"] = [None if len(leaf) == n else _first_row(leaf) for leaf in leaves]
        own["has_infos"] = True
    trajectory = Trajectory.from_arrays(
        episode.observations,
        episode.actions,
        rewards,
        extras=extras,
        discounts=discounts,
        terminated=own["ending"][0],
        truncated=own["ending"][1],
    )
    return trajectory, own


def _first_row(leaf: Any) -> Any:
    return leaf[:1].tolist() if leaf.dtype.kind in "OU" else leaf[:1].copy()


def _as_text(leaf: Any) -> Any:
    """Returns an info's array with str in place of bytes, which is how HDF5 gives text back."""
    if leaf.dtype.kind not in "OS" or not all(isinstance(item, bytes) for item in leaf.flat):
        return leaf
    return np.array([item.decode() for item in leaf.flat], object).reshape(leaf.shape)
