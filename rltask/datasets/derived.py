"""New stores that are made from one: some of its episodes, or all with other rewards."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from rltask.datasets.minari_files import KEY
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidData, NotEnoughData
from rltask.replay import ReplayStore, around, core_of
from rltask.store import WholeEpisodes
from rltask.task import RLTask
from rltask.values import checks, fields, generators

T = TypeVar("T")


def select(store: ReplayStore | RLTask, keep: Callable[[Trajectory], Any]) -> ReplayStore:
    """Returns a new store of the episodes for which `keep(trajectory)` is true.

    `keep` sees each episode once, with its pieces joined. The steps have the same keys, epochs,
    annotations and priorities as before, and the store has the same settings and metadata.
    """
    checks.function("keep", keep, "trajectory -> bool")
    episodes = WholeEpisodes(core_of(store_of(store)))
    answers = _answers("keep", keep, episodes, lambda _, given: fields.as_flag("its result", given))
    return around(episodes.chosen(np.fromiter(answers, bool)))


def split(
    store: ReplayStore | RLTask, share: float, *, seed: int | None = None
) -> tuple[ReplayStore, ReplayStore]:
    """Returns two new stores, as `select` makes them: the rest, and a random share of the episodes.

    The share is rounded to whole episodes. Unless it is 0 or 1, each store gets at least one.
    """
    share, episodes = checks.fraction("share", share), WholeEpisodes(core_of(store_of(store)))
    ids, least = np.unique(episodes.ids), int(0 < share < 1)
    if len(ids) < 2 * least:
        raise NotEnoughData(f"A split needs 2 episodes, and the store has {len(ids)}. Add more.")
    n = min(max(round(share * len(ids)), least), len(ids) - least)
    is_drawn = np.isin(episodes.ids, generators.seeded(checks.seed(seed)).permutation(ids)[:n])
    return around(episodes.chosen(~is_drawn)), around(episodes.chosen(is_drawn))


def relabel(
    store: ReplayStore | RLTask,
    *,
    rewards: Callable[[Trajectory], Any] | None = None,
    gamma: float | None = None,
) -> ReplayStore:
    """Returns a new store, as `select` makes it, whose returns are calculated anew.

    Args:
        rewards: Gives the T rewards of an episode of T steps. None keeps those that it has.
        gamma: The new store's. None keeps this one's.
    """
    store = store_of(store)
    gamma = store.gamma if gamma is None else checks.fraction("gamma", gamma)
    episodes = WholeEpisodes(core_of(store))
    if rewards is None:
        return around(episodes.relabelled(None, gamma))
    checks.function("rewards", rewards, "trajectory -> one reward for each step")
    new = around(episodes.relabelled(_answers("rewards", rewards, episodes, _as_rewards), gamma))
    for notes in new.metadata.get(KEY, {}).get("episodes", {}).values():
        notes.pop("rewards", None)  # Or `to_minari` would write the old ones.
    return new


def store_of(given: object) -> ReplayStore:
    """Returns a store, or a task's."""
    store = given.store if isinstance(given, RLTask) else given
    if not isinstance(store, ReplayStore):
        remedy = "it must be a ReplayStore or an RLTask. ReplayStore.load opens any saved store."
        raise checks.refuse("store", given, remedy)
    return store


def _answers(
    argument: str,
    function: Callable[[Trajectory], Any],
    episodes: WholeEpisodes,
    checked: Callable[[Trajectory, Any], T],
) -> Iterator[T]:
    """Yields a user's function of each episode. An error names the two."""
    for episode in episodes:
        try:
            yield checked(episode, function(episode))
        except Exception as error:
            name = getattr(function, "__qualname__", None) or checks.brief(function)
            cause = error if isinstance(error, InvalidData) else repr(error)
            problem = f"{argument}={name} failed on episode {episode.episode_id}, {episode}"
            raise InvalidData(f"{problem}: {cause}") from error


def _as_rewards(episode: Trajectory, given: Any) -> fields.Array:
    rewards, steps = fields.as_float32("its result", given), len(episode) - 1
    if rewards.shape != (steps,):
        raise InvalidData(
            f"its result has shape {rewards.shape}, but must have ({steps},): one for each step, "
            "and none for the final observation."
        )
    return rewards
