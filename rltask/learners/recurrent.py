"""What DQN becomes with a GRU (Kapturowski, Ostrovski, Quan, Munos and Dabney, 2019: R2D2).

A state is all that the network knows before it sees a step's observation: the GRU's last output,
the last action as one-hot, and the tanh of the last reward. It is zero where an episode begins.
Each step is stored with its state. An update starts from the stored one, renews it over some
steps of burn-in, and learns from the sequence that follows.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltask import samplers
from rltask.episodes.trajectory import Trajectory
from rltask.learners import networks
from rltask.learners.networks import Params
from rltask.task import RLTask
from rltask.values import checks
from rltask.views.batches import SliceBatch

_STATE = "extras/state"
_FIELDS = ("observations", "actions", "rewards", "terminated", "step_discounts")
_SLOPE = 1e-3  # The least slope of `squashed`.


def squashed(x: jax.Array) -> jax.Array:
    """Returns sign(x) * (sqrt(|x| + 1) - 1) + 0.001 * x: a value in the network's units."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + _SLOPE * x


def unsquashed(y: jax.Array) -> jax.Array:
    """The inverse of `squashed`, in a form that subtracts no two close numbers."""
    b = 1 + 2 * _SLOPE
    root = 2 * jnp.abs(y) / (b + jnp.sqrt(b * b + 4 * _SLOPE * jnp.abs(y)))  # sqrt(|x| + 1) - 1
    return jnp.sign(y) * root * (root + 2)


def n_step_targets(rewards: Any, discounts: Any, values: Any, mask: Any, n: int) -> Any:
    """Returns G_n, where G_k[t] = rewards[t] + discounts[t] * G_(k-1)[t + 1], and G_0 = values.

    After a row's last real step G_k is the value, so the last steps' sums have fewer rewards.
    Shapes: rewards, discounts and mask [B, L], values [B, L + 1] -> [B, L].
    """

    def longer(_: int, sums: jax.Array) -> jax.Array:
        return sums.at[:, :-1].set(jnp.where(mask, rewards + discounts * sums[:, 1:], sums[:, :-1]))

    return jax.lax.fori_loop(0, min(n, rewards.shape[1]), longer, values)[:, :-1]


class Recurrent:
    """A torso, a GRU and a dueling head: how they act, and their loss on sequences."""

    def __init__(
        self,
        task: RLTask,
        torso: networks.Network,
        gru_size: int,
        sequence_length: int,
        burn_in: int,
        n_step: int,
        eta: float,
    ) -> None:
        self._gamma, self._torso = task.gamma, torso
        self._size = checks.integer("gru_size", gru_size, most=networks.LARGEST_LAYER)
        self._length = checks.integer("sequence_length", sequence_length)
        self._burn_in = checks.integer("burn_in", burn_in, least=0)
        self._n_step, self._eta = checks.integer("n_step", n_step), checks.fraction("eta", eta)
        self._actions = np.arange(task.action_space.n) + getattr(task.action_space, "start", 0)
        self.width = self._size + len(self._actions) + 1  # Of a state.
        self._blank = np.zeros((1, self.width), np.float32)
        self.output = self._blank[:, : self._size]  # The GRU's last, in each open episode.

    @functools.cached_property
    def _step(self) -> Any:
        return jax.jit(self.step)

    def sequences(
        self, store: Any, shape: tuple[int, ...], sampler: samplers.Sampler | None
    ) -> Any:
        """Returns a stream of sequences that overlap by half."""
        make = functools.partial(
            store.slices,
            shape,
            self._length,
            starts="any",
            stride=max(self._length // 2, 1),
            burn_in=self._burn_in,
            once=[_STATE],
            fields=[*_FIELDS, "last_observations", _STATE],
            sampler=sampler,
        )
        stream = functools.cache(make)  # Made at the first draw, when the store has states.
        return iter(lambda: next(stream()), None)

    def keys(self, batch: SliceBatch) -> Any:
        """Returns the keys that bear the sequences' priorities."""
        return batch.keys[:, self._burn_in]

    def init(self, key: jax.Array, example: Any) -> Params:
        torso, gru, head = jax.random.split(key, 3)
        size, width = self._size, self.width
        return {
            **self._torso.init(torso, example, 3 * size, output_scale=1.0),
            "gru": jax.random.normal(gru, (width, 3 * size)) / math.sqrt(width),
            "head": networks.init_mlp(head, [size, size, 1 + len(self._actions)], 0.1),
        }

    def _gru(self, params: Params, state: jax.Array, inputs: jax.Array) -> jax.Array:
        """Returns the next output. `inputs` is the torso's term in each gate and the candidate."""
        own, given = (jnp.split(x, 3, axis=-1) for x in (state @ params["gru"], inputs))
        reset, keep = jax.nn.sigmoid(own[0] + given[0]), jax.nn.sigmoid(own[1] + given[1])
        return keep * state[:, : self._size] + (1 - keep) * jnp.tanh(reset * own[2] + given[2])

    def _q(self, params: Params, outputs: jax.Array) -> jax.Array:
        """Returns each action's squashed value."""
        value, advantages = jnp.split(networks.mlp(params["head"], outputs), [1], axis=-1)
        return value + advantages - advantages.mean(axis=-1, keepdims=True)

    def state_after(self, output: Any, actions: Any, rewards: Any, xp: Any = np) -> Any:
        """Returns the state that follows a step."""
        parts = output, actions[:, None] == self._actions, xp.tanh(rewards)[:, None]
        return xp.concatenate(parts, axis=1, dtype=np.float32)

    def step(self, params: Params, state: Any, observations: Any) -> tuple[Any, Any]:
        """Returns each action's squashed value, and the GRU's output."""
        output = self._gru(params, state, self._torso.apply(params, observations))
        return self._q(params, output), output

    def act(self, params: Params, observations: Any, context: Any) -> tuple[Any, Any]:
        """Follows some environments. Returns their best actions, and the extras to store."""
        output = np.where(context.first[:, None], 0, self.output)
        state = self.state_after(output, context.previous_actions, context.previous_rewards)
        state[context.first] = 0
        q, self.output = map(np.asarray, self._step(params, state, observations))
        return self._actions[q.argmax(axis=-1)], {"state": state}

    def policy(self, params: Params, trajectory: Trajectory) -> tuple[Any, None, Any]:
        """Goes on from the state in the last step's extras, or without one from the beginning."""
        state = (trajectory[-2:].extras or {}).get("state")
        state, recent = (self._blank, trajectory) if state is None else (state, trajectory[-2:])
        for t in range(len(recent)):
            step = networks.numeric(recent[t : t + 1].to_np())
            q, output = map(np.asarray, self._step(params, state, step.observations))
            if t < len(recent) - 1:
                state = self.state_after(output, step.actions, step.rewards)
        return self._actions[q.argmax()], None, {"state": state[0]}

    def _unroll(self, params: Params, state: Any, steps: Any) -> tuple[Any, jax.Array]:
        """Returns the state after [B, T] steps, and each one's output. Padding leaves it as is."""
        observations, actions, rewards, mask = steps
        flat = jax.tree_util.tree_map(lambda x: x.reshape(-1, *x.shape[2:]), observations)
        inputs = self._torso.apply(params, flat).reshape(*mask.shape, -1)

        def step(state: Any, column: Any) -> tuple[Any, jax.Array]:
            inputs, actions, rewards, is_real = column
            output = self._gru(params, state, inputs)
            after = self.state_after(output, actions, rewards, jnp)
            return jnp.where(is_real[:, None], after, state), output

        columns = [x.swapaxes(0, 1) for x in (inputs, actions, rewards, mask)]
        state, outputs = jax.lax.scan(step, state, columns)
        return state, outputs.swapaxes(0, 1)

    def _values(self, params: Params, batch: SliceBatch) -> jax.Array:
        """Returns Q[B, L + 1, actions], for the steps after the burn-in and the observation after.

        That last observation stands in every column that follows a row's last real step.
        """
        each = jax.tree_util.tree_map
        b, state = self._burn_in, batch.extras["state"].astype(jnp.float32)
        steps = batch.observations, batch.actions, batch.rewards, batch.mask > 0
        if b:
            before = each(lambda x: x[:, :b], steps)
            state, _ = self._unroll(*jax.lax.stop_gradient((params, state, before)))
        observations, actions, rewards, mask = each(
            lambda x: jnp.concatenate([x[:, b:], jnp.zeros_like(x[:, :1])], axis=1), steps
        )
        observations = each(
            lambda x, last: jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - 2)), x, last),
            observations,
            each(lambda x: x[:, None], batch.last_observations),
        )
        _, outputs = self._unroll(params, state, (observations, actions, rewards, mask))
        return self._q(params, outputs)

    def loss(self, params: Params, target_params: Params, batch: SliceBatch) -> tuple[Any, Any]:
        """Returns the mean squared error, with each sequence's priority and the mean Q-value."""
        b, values = self._burn_in, self._values(params, batch)
        best = values.argmax(axis=-1, keepdims=True)
        later = jnp.take_along_axis(self._values(target_params, batch), best, axis=-1)[..., 0]
        own = 1 if batch.step_discounts is None else batch.step_discounts
        discounts, mask = jnp.where(batch.terminated, 0, self._gamma * own), batch.mask[:, b:] > 0
        targets = n_step_targets(
            batch.rewards[:, b:], discounts[:, b:], unsquashed(later), mask, self._n_step
        )
        q = jnp.sum(values[:, :-1], axis=-1, where=batch.actions[:, b:, None] == self._actions)
        errors = jnp.where(mask, jnp.abs(squashed(targets) - q), 0)
        mean = errors.mean(axis=1, where=mask)
        priorities = self._eta * errors.max(axis=1) + (1 - self._eta) * mean
        loss = jnp.mean(batch.weights[:, None] * jnp.square(errors), where=mask)
        return loss, (priorities, unsquashed(q).mean(where=mask))
