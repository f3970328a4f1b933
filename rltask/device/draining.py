"""Writing a ring's steps to a store, so that episodes go on from one drain to the next.

A ring's state is a pytree, and cannot hold a writer. So each store has a few writers here, and the
state that a drain returns names its own by a number that it carries as its lap.
"""

import dataclasses
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.errors import Error
from rltask.replay import ReplayStore, core_of
from rltask.store import MAX_LANES, Writer, episodes_of
from rltask.values import fields

_MAX_WRITERS = 16  # For a store. Beyond these two limits, the longest unused one is closed.
_MAX_ENVS = MAX_LANES // 2  # Over all of those, which leaves lanes for the user's own.
_NEAR_LAPS = 2**16  # A state that is fewer past a writer's lap is taken to have overrun it.


class Held(NamedTuple):
    """All that a ring holds, on the host. Each leaf is [time, n_envs, ...], oldest first."""

    steps: Any  # A Rollout without its flags.
    endings: Any
    first_steps: Any  # [n_envs]: the number of each oldest step in its episode.
    lap: int  # That of the oldest step.
    slots: tuple[int, int]  # Of the oldest step, and of the one to come after the newest.


@dataclasses.dataclass(eq=False)
class _Open:
    """A writer whose episodes are open, and the state that would go on with them."""

    writer: Writer
    lap: int
    slot: int
    has_ended: Any  # [n_envs]
    observations: list[bytes]  # The last of each episode that has not.


_open = weakref.WeakKeyDictionary[ReplayStore, dict[_Open, None]]()


def drain(held: Held, store: ReplayStore, epoch: int | None) -> int:
    """Adds the steps, all or none. Returns the lap for the emptied ring."""
    n_envs, steps = len(held.first_steps), held.steps
    known, lap = _open.setdefault(store, {}), _next_lap(held)
    if n_envs > _MAX_ENVS:
        _write_in_groups(held, store, epoch)
        return lap
    near = [own for own in list(known) if 0 <= held.lap - own.lap < _NEAR_LAPS]
    last = next((own for own in near if _goes_on(own, held)), None)
    # It is listed only between drains, so after a Ctrl-C no step is added to its episodes twice.
    if last and known.pop(last, "taken") is None:
        writer = last.writer
    else:
        _close_down_to(known, _MAX_WRITERS, _MAX_ENVS - n_envs)
        last, writer = None, Writer(None, core_of(store), n_envs)  # It must not keep `store` alive.
    try:
        _write(writer, held, epoch, last and last.has_ended)
    except Error:
        known.update(dict.fromkeys([last] if last else []))
        raise
    for overrun in near[:1] if last is None else ():
        _close(known, overrun)
    has_ended = held.endings[-1] > 0
    finals = _bytes(_at(steps.next_observations, -1), ~has_ended)
    known[_Open(writer, lap, held.slots[1], has_ended, finals)] = None
    _close_down_to(known, _MAX_WRITERS, _MAX_ENVS)
    return lap


def _next_lap(held: Held) -> int:
    """Returns a number that tells this state from others, and is the same in every run."""
    digest = xxhash.xxh3_64(seed=held.lap)
    for leaf in jax.tree_util.tree_leaves([held.steps.rewards.T, _at(held.steps, -1)]):
        digest.update(leaf.ravel().view(np.uint8))
    return 2**30 + digest.intdigest() % 2**31  # Far from 0, which is padding's.


def _goes_on(last: _Open, held: Held) -> bool:
    return (
        (last.lap, last.slot) == (held.lap, held.slots[0])
        and episodes_of(last.writer).n_open() == len(held.first_steps)  # A load closes them.
        and last.observations == _bytes(_at(held.steps.observations, 0), ~last.has_ended)
    )


def _write(writer: Writer, held: Held, epoch: int | None, has_ended: Any = None) -> None:
    """Begins the episodes that have ended, or all for a new writer, and adds the steps."""
    steps, first = held.steps, _at(held.steps.observations, 0)
    if has_ended is None:
        episodes_of(writer).take_up(first, held.first_steps)
    elif has_ended.any():
        writer.reset(first, has_ended)
    endings = np.ascontiguousarray(held.endings)
    ends = np.divmod(np.flatnonzero(endings > 0), endings.shape[1])

    def following(seen: Any, after: Any) -> Any:
        """After the last step it is a stand-in, which the next drain's reset replaces."""
        new = np.empty_like(seen)  # It lies as the ring does, so no row is transposed.
        new[:-1], new[-1] = seen[1:], after[-1]
        return new

    def swap_in_finals(new: Any, after: Any) -> Any:
        """Returns the observations that they replace, which begin the next episodes."""
        resets = np.zeros(new.shape, new.dtype)
        resets[ends], new[ends] = new[ends], after[ends]
        return resets

    new = jax.tree_util.tree_map(following, steps.observations, steps.next_observations)
    resets = jax.tree_util.tree_map(swap_in_finals, new, steps.next_observations)
    writer.rollout(
        steps.actions,
        np.ascontiguousarray(steps.rewards),
        new,
        terminated=endings == TERMINATED,
        truncated=endings == TRUNCATED,
        dist_inputs=steps.dist_inputs,
        extras=steps.extras,
        epoch=epoch,
        reset_observation=resets,
    )


def _write_in_groups(held: Held, store: ReplayStore, epoch: int | None) -> None:
    """For more environments than can stay open. Their episodes are truncated."""
    fields.as_float32("rewards", held.steps.rewards.ravel())  # Only this can fail a later group.
    _close_down_to(_open[store], 0, 0)
    for first in range(0, len(held.first_steps), _MAX_ENVS):
        envs = slice(first, first + _MAX_ENVS)
        steps, endings = _at((held.steps, held.endings), (slice(None), envs))
        own = held._replace(steps=steps, endings=endings, first_steps=held.first_steps[envs])
        with store.writer(len(own.first_steps)) as writer:
            _write(writer, own, epoch)


def _close_down_to(known: dict[_Open, None], n_writers: int, n_envs: int) -> None:
    while len(own := list(known)) > n_writers or sum(len(x.has_ended) for x in own) > n_envs:
        _close(known, own[0])


def _close(known: dict[_Open, None], own: _Open) -> None:
    if known.pop(own, "taken") is None:
        own.writer.close()


def _at(tree: Any, index: Any) -> Any:
    return jax.tree_util.tree_map(lambda leaf: leaf[index], tree)


def _bytes(tree: Any, rows: Any) -> list[bytes]:
    return [leaf[rows].tobytes() for leaf in jax.tree_util.tree_leaves(tree)]
