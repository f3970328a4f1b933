"""A ring of rollouts from several environments, as pure functions on a pytree."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rltask.device import draining, leaves, tree
from rltask.device.ring import MAX_SLOTS
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.errors import InvalidData
from rltask.replay import ReplayStore
from rltask.values import checks, fields
from rltask.views.batches import SliceBatch

_LARGEST_PRIORITY = 1e29  # The sum of MAX_SLOTS of them is finite in float32.
_LAST_NUMBER = 2**30 - 1  # A mark has room for this one, which all later steps share.


class Rollout(NamedTuple):
    """Steps of several environments. Every leaf is [n_envs, time, ...]."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any  # Where an episode ends, its true final observation.
    terminated: Any
    truncated: Any
    dist_inputs: Any = None
    extras: Any = None


class TrajectoryState(NamedTuple):
    steps: Rollout  # Each leaf is [n_envs, capacity, ...]. The two flags are in `marks`.
    marks: jax.Array  # 4 times each step's number within its episode, plus its ending.
    next_numbers: jax.Array  # [n_envs]
    cursor: jax.Array  # The time slot that is written next.
    lap: jax.Array  # How often the cursor has gone round, from 1 or from what `drain` sets.
    size: jax.Array  # The time slots held.
    masses: tree.Tree | None  # priority ** alpha
    highest: jax.Array  # No mass is higher.
    skipped: jax.Array  # How many priorities were not valid, and so were not set.


@dataclasses.dataclass(frozen=True)
class TrajectoryRing:
    """Holds each environment's newest `capacity` steps, and draws slices of one episode each.

    Donate the state to `jit`, and it is updated in place.

    Args:
        alpha: Makes draws go by priority ** alpha. With None they are uniform.
    """

    n_envs: int
    capacity: int
    alpha: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_envs", checks.integer("n_envs", self.n_envs, most=MAX_SLOTS))
        capacity = checks.integer("capacity", self.capacity, most=MAX_SLOTS // self.n_envs)
        object.__setattr__(self, "capacity", capacity)
        if self.alpha is not None:
            object.__setattr__(self, "alpha", checks.fraction("alpha", self.alpha))

    def init(
        self, observation: Any, action: Any, *, dist_inputs: Any = None, extras: Any = None
    ) -> TrajectoryState:
        """Returns an empty ring for steps like this one, which has no batch axes."""
        example = Rollout(
            observation, action, np.float32(0), observation, None, None, dist_inputs, extras
        )
        shape = (self.n_envs, self.capacity)
        return TrajectoryState(
            steps=leaves.zeros(example, shape),
            marks=jnp.zeros(shape, jnp.int32),
            next_numbers=jnp.zeros(self.n_envs, jnp.int32),
            cursor=jnp.int32(0),
            lap=jnp.uint32(1),
            size=jnp.int32(0),
            masses=None if self.alpha is None else tree.empty(self.n_envs * self.capacity),
            highest=jnp.float32(1),
            skipped=jnp.int32(0),
        )

    def insert(self, state: TrajectoryState, rollout: Rollout) -> TrajectoryState:
        """Adds a rollout that goes on from the last one.

        Its steps get the highest priority that is still held, or 1 if none is above 0.
        """
        self._check(state)
        if not isinstance(rollout, Rollout):
            raise checks.refuse("rollout", type(rollout), "it must be a rltask.device.Rollout.")
        n_envs, time = leaves.leading_shape(rollout, "rollout", 2)
        if n_envs != self.n_envs or not 0 < time <= self.capacity:
            raise InvalidData(
                f"The rollout's leaves begin with {(n_envs, time)}, but they must be "
                f"[n_envs={self.n_envs}, time], with time from 1 to capacity={self.capacity}."
            )
        if jnp.ndim(rollout.terminated) != 2 or jnp.ndim(rollout.truncated) != 2:
            raise InvalidData("The rollout's terminated and truncated must be [n_envs, time].")
        for name in ("terminated", "truncated"):
            if isinstance(flags := getattr(rollout, name), np.ndarray):
                fields.as_flags(f"rollout/{name}", flags)
        endings = jnp.where(
            rollout.terminated, TERMINATED, jnp.where(rollout.truncated, TRUNCATED, 0)
        )
        rewards = jnp.asarray(rollout.rewards).astype(jnp.float32)
        rollout = rollout._replace(rewards=rewards, terminated=None, truncated=None)
        rollout = leaves.conformed(rollout, state.steps, "rollout", 2)

        # When, in this rollout's time, each step's episode began, and then the next step's.
        t = jnp.arange(time + 1, dtype=jnp.int32)
        begun = -jnp.minimum(state.next_numbers[:, None], _LAST_NUMBER)
        starts = jnp.concatenate([begun, jnp.where(endings, t[1:], begun)], axis=1)
        numbers = jnp.minimum(t - jax.lax.cummax(starts, axis=1), _LAST_NUMBER)
        slots = (state.cursor + t[:-1]) % self.capacity

        def written(held: jax.Array, new: jax.Array) -> jax.Array:
            if time == 1:  # It cannot wrap, and this is quicker than a scatter.
                return jax.lax.dynamic_update_slice_in_dim(held, new, state.cursor, axis=1)
            return held.at[:, slots].set(new, unique_indices=True, mode="promise_in_bounds")

        masses, highest = state.masses, state.highest
        if masses is not None:
            where = (jnp.arange(n_envs, dtype=jnp.int32)[:, None] * self.capacity + slots).ravel()
            masses = masses._replace(leaves=masses.leaves.at[where].set(0))
            highest = self._highest_mass(state, masses.leaves)
            masses = tree.assigned(masses, where, highest)
        return state._replace(
            steps=jax.tree_util.tree_map(written, state.steps, rollout),
            marks=written(state.marks, 4 * numbers[:, :-1] + endings),
            next_numbers=numbers[:, -1],
            cursor=(state.cursor + time) % self.capacity,
            lap=state.lap + (state.cursor + time >= self.capacity),
            size=jnp.minimum(state.size + time, self.capacity),
            masses=masses,
            highest=highest,
        )

    def _highest_mass(self, state: TrajectoryState, masses: jax.Array) -> jax.Array:
        """Returns it, or else 1. Mostly one of the newest steps has it still, so none is sought."""
        newest = jnp.arange(self.n_envs) * self.capacity + (state.cursor - 1) % self.capacity
        is_known = masses[newest].max() == state.highest
        highest = jax.lax.cond(is_known, lambda: state.highest, masses.max)
        return jnp.where(highest > 0, highest, 1)

    def _check(self, state: TrajectoryState) -> None:
        if not isinstance(state, TrajectoryState):
            raise checks.refuse("state", state, "it comes first, and is what the ring's init made.")
        leaves.check_state(state.marks, (self.n_envs, self.capacity))

    def _age(self, state: TrajectoryState, slots: jax.Array) -> jax.Array:
        """Returns 0 for the newest time slot, 1 for the one before, and so on."""
        return (state.cursor - 1 - slots) % self.capacity

    def _lap_of(self, state: TrajectoryState, slots: jax.Array) -> jax.Array:
        return state.lap - (slots >= state.cursor)

    def sample(
        self, state: TrajectoryState, key: jax.Array, batch_size: int, length: int, beta: Any = 0.4
    ) -> SliceBatch:
        """Returns slices that start at any step, and stop at its episode's end or the newest step.

        They have no returns. If there is nothing to draw, all of the batch is padding.
        """
        self._check(state)
        batch_size = checks.integer("batch_size", batch_size, most=MAX_SLOTS)
        length = checks.integer("length", length, most=self.capacity)
        if state.masses is None:
            drawn = leaves.below(key, state.size * self.n_envs, batch_size)
            envs = drawn % self.n_envs
            firsts = (state.cursor - 1 - drawn // self.n_envs) % self.capacity
            weights = jnp.full(batch_size, state.size > 0, jnp.float32)
            is_drawn = weights > 0
        else:
            beta = beta if isinstance(beta, jax.core.Tracer) else checks.fraction("beta", beta)
            drawn, masses = tree.descend(state.masses, key, batch_size)
            envs, firsts, is_drawn = drawn // self.capacity, drawn % self.capacity, masses > 0
            weights = jnp.where(is_drawn, (tree.least(state.masses) / masses) ** beta, 0)
        t = jnp.arange(length, dtype=jnp.int32)
        slots = (firsts[:, None] + t) % self.capacity
        where = envs[:, None] * self.capacity + slots

        def read(held: jax.Array, at: jax.Array) -> jax.Array:
            return held.reshape(-1, *held.shape[2:]).at[at].get(mode="promise_in_bounds")

        marks = read(state.marks, where)
        ending_at = jnp.where(marks & 3, t, length).min(axis=1)
        mask = (t <= jnp.minimum(ending_at, self._age(state, firsts))[:, None]) & is_drawn[:, None]
        last = (
            envs * self.capacity + (firsts + jnp.maximum(mask.sum(axis=1), 1) - 1) % self.capacity
        )

        def masked(values: jax.Array, is_real: jax.Array) -> jax.Array:
            is_real = is_real.reshape(is_real.shape + (1,) * (values.ndim - is_real.ndim))
            return jnp.where(is_real, values, jnp.zeros((), values.dtype))

        steps = state.steps._replace(next_observations=None)
        members = jax.tree_util.tree_map(
            lambda held: masked(read(held, where), mask), steps
        )._asdict()
        del members["next_observations"]
        members["terminated"] = mask & (marks & 3 == TERMINATED)
        members["truncated"] = mask & (marks & 3 == TRUNCATED)
        keys = jnp.stack([where.astype(jnp.uint32), self._lap_of(state, slots)], axis=-1)
        finals = jax.tree_util.tree_map(
            lambda held: masked(read(held, last), is_drawn), state.steps.next_observations
        )
        return SliceBatch(
            **members,
            returns=None,
            mask=mask.astype(jnp.float32),
            keys=masked(keys, mask),
            weights=weights,
            last_observations=finals,
            step_numbers=masked(marks >> 2 & _LAST_NUMBER, mask),
            has_dist_inputs=None if steps.dist_inputs is None else mask,
            has_extras=None if steps.extras is None else mask,
        )

    def update_priorities(
        self, state: TrajectoryState, keys: Any, priorities: Any
    ) -> TrajectoryState:
        """Sets the raw priorities of steps. Shapes: keys [..., 2], priorities [...].

        Padding and overwritten steps are ignored, and a repeated key takes its last value. Nothing
        can raise under `jit`, so a NaN, negative or huge one is skipped, and counted in `skipped`.
        """
        if state.masses is None:
            raise checks.refuse(
                "alpha", None, "priorities need a ring that was made with an alpha."
            )
        if jnp.shape(keys) != (*jnp.shape(priorities), 2):
            raise InvalidData(
                f"keys has shape {jnp.shape(keys)} and priorities {jnp.shape(priorities)}, but "
                "they must be [..., 2] and [...]. For a slice's priority, pass keys[:, 0]."
            )
        where, laps = jnp.asarray(keys, jnp.uint32).reshape(-1, 2).T
        priorities = jnp.ravel(jnp.asarray(priorities, jnp.float32))
        n_slots = self.n_envs * self.capacity
        slots = (where % self.capacity).astype(jnp.int32)
        is_held = (
            (where < n_slots)
            & (laps == self._lap_of(state, slots))
            & (self._age(state, slots) < state.size)
        )
        is_valid = (priorities >= 0) & (priorities <= _LARGEST_PRIORITY)
        is_set = is_held & is_valid
        where = jnp.where(is_set, where.astype(jnp.int32), len(state.masses.leaves))
        scratched, lasts = tree.last_of_each(state.masses, where)
        priorities = jnp.where(is_set, priorities.at[lasts].get(mode="clip"), 0)
        masses = jnp.where(priorities > 0, priorities**self.alpha, 0)
        return state._replace(
            masses=tree.assigned(scratched, where, masses),
            highest=jnp.maximum(state.highest, masses.max(initial=0)),
            skipped=state.skipped + jnp.sum(is_held & ~is_valid, dtype=jnp.int32),
        )

    def size(self, state: TrajectoryState) -> jax.Array:
        """Returns how many steps it holds, over all environments."""
        return state.size * self.n_envs

    def drain(
        self, state: TrajectoryState, store: ReplayStore, epoch: int | None = None
    ) -> TrajectoryState:
        """Adds every step to a store, all or none, and returns the ring emptied. Not for `jit`.

        Episodes stay open in the store, and go on when the returned state is next drained to it.
        If steps were overwritten in between, they are truncated there. Priorities are left behind.
        """
        self._check(state)
        if isinstance(state.cursor, jax.core.Tracer):
            raise InvalidData("drain writes to the host, so call it outside jit, scan and vmap.")
        if not isinstance(store, ReplayStore):
            raise checks.refuse("store", store, "it must be a rltask.ReplayStore.")
        epoch = checks.optional_integer("epoch", epoch, least=0)
        if not int(state.size):
            return state
        lap = draining.drain(self._held(state), store, epoch)
        masses = None if self.alpha is None else tree.empty(self.n_envs * self.capacity)
        return state._replace(size=jnp.int32(0), lap=jnp.uint32(lap), masses=masses)

    def _held(self, state: TrajectoryState) -> draining.Held:
        cursor, size = int(state.cursor), int(state.size)
        laps, first = divmod(cursor - size, self.capacity)

        def in_order(leaf: Any) -> Any:
            own = leaf[:, first : first + size]
            if first + size > self.capacity:
                own = np.concatenate([own, leaf[:, :cursor]], axis=1)
            return own.swapaxes(0, 1)

        steps, marks = jax.tree_util.tree_map(in_order, leaves.on_host((state.steps, state.marks)))
        lap = (int(state.lap) + laps) % 2**32
        return draining.Held(steps, marks & 3, marks[0] >> 2 & _LAST_NUMBER, lap, (first, cursor))
