"""Double DQN with n-step targets (van Hasselt, Guez and Silver, 2016; arXiv:1509.06461).

Every few steps of epsilon-greedy play, one batch of transitions moves Q(s, a) towards

    rewards + discounts * Q_target(s', argmax Q(s', .))

With a `gru_size` the batches are sequences, and `recurrent.py` has the network and its loss.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rltask import envs
from rltask.distributed import ShardedStore
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidArgument
from rltask.learners import networks
from rltask.learners.descent import AnnealedAdam
from rltask.learners.experience import Demonstrations, Experience
from rltask.learners.exploring import Explorer, Rounds, Weights
from rltask.learners.recurrent import Recurrent
from rltask.learners.remote import MakeCollector
from rltask.task import RLTask
from rltask.values import checks
from rltask.values.settings import fixed_arguments
from rltask.views.batches import TransitionBatch
from rltask.views.hindsight import Hindsight

_MAX_GRADIENT_NORM = 10.0
_UPDATES_PER_DRAW = 8  # On Ray, where a draw costs a round trip.


class State(NamedTuple):
    """All that changes in training."""

    params: networks.Params
    target_params: networks.Params
    optimizer_state: Any
    updates: jax.Array
    memory: Any = None  # The GRU's last output, in the episode that is open.


def _choose(values: jax.Array, key: jax.Array | None, epsilon: Any) -> jax.Array:
    """Returns each row's best column. With a key, that share of the rows gets a random one."""
    if key is None:
        return values.argmax(axis=-1)
    whether, which = jax.random.split(key)
    random = jax.random.randint(which, values.shape[:1], 0, values.shape[1])
    return jnp.where(
        jax.random.bernoulli(whether, epsilon, random.shape), random, values.argmax(-1)
    )


class _Greedy(Explorer):
    def __init__(
        self, network: networks.Network, recurrent: Recurrent | None, actions: range, *epsilons: Any
    ) -> None:
        super().__init__(*epsilons)
        self._network, self._recurrent, self._actions = network, recurrent, actions
        self.has_memory = recurrent is not None

    @functools.cached_property
    def _best(self) -> Any:
        return jax.jit(lambda *given: self._network.apply(*given).argmax(-1) + self._actions.start)

    def chosen(self, params: Any, observations: Any, context: Any, _: Any) -> tuple[Any, Any]:
        if self._recurrent:
            return self._recurrent.act(params, observations, context)
        return np.asarray(self._best(params, observations)).astype(np.int64), None

    def random(self, generator: np.random.Generator, n: int) -> Any:
        return generator.integers(self._actions.start, self._actions.stop, n)


@gin.configurable(module="rltask", denylist=["task", "collector", "store"])
@fixed_arguments
class DQN:
    """Learns Q-values for Discrete actions. `RLTask.max_replay_steps` sets its memory.

    Args:
        task: Where to play and store. Its seed, gamma and frame stack are the learner's too.
        conv_layers: (channels, kernel size, stride) for each convolution before the MLP.
        hidden_sizes: Of the MLP.
        learning_rate: Adam's.
        batch_size: Transitions per update, or with a GRU sequences.
        n_step: The rewards in a target, before it bootstraps.
        steps_per_epoch: An epoch ends with the episode in which the steps reach a multiple of this.
        steps_per_update: Environment steps between updates.
        learning_starts: Steps before the first update.
        target_period: Updates between copies to the target network.
        final_epsilon: The share of random actions, which falls to this from 1 ...
        exploration_steps: ... over so many steps.
        annealing_steps: Over so many steps the learning rate falls to 0, and beta rises to 1.
        prioritized: Whether to draw by the size of the last error, with `alpha` and `beta`.
        hindsight: True relabels goals by the environment's `compute_reward`. Or give a Hindsight.
        demonstrations: A store, its path or a list of trajectories, to fill half of each batch.
        gru_size: Puts a GRU of this size after the MLP. The next three apply only with one.
        sequence_length: The steps of a sequence that are learned from.
        burn_in: The steps before those, which only renew the stored state.
        eta: A sequence's priority is eta * its largest error + (1 - eta) * its mean error.
        collector: Makes a RayCollector of a policy, to play in place of the task.
        steps_per_round: The runners get new parameters after so many steps in all.
        runner_epsilons: The first runner's `final_epsilon` and the last one's. Those between are
            spaced geometrically.
        store: Holds the steps in place of the task's own store.
    """

    policy_arguments: ClassVar = "conv_layers", "hidden_sizes", "gru_size", "final_epsilon"

    def __init__(
        self,
        task: RLTask,
        *,
        conv_layers: Sequence[tuple[int, int, int]] = (),
        hidden_sizes: Sequence[int] = (128, 128),
        learning_rate: float = 5e-4,
        batch_size: int = 128,
        n_step: int = 3,
        steps_per_epoch: int = 10_000,
        steps_per_update: int = 8,
        learning_starts: int = 5000,
        target_period: int = 100,
        final_epsilon: float = 0.01,
        exploration_steps: int = 100_000,
        annealing_steps: int | None = None,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        hindsight: bool | Hindsight = False,
        demonstrations: Demonstrations | None = None,
        gru_size: int | None = None,
        sequence_length: int = 16,
        burn_in: int = 4,
        eta: float = 0.9,
        collector: MakeCollector | None = None,
        steps_per_round: int = 512,
        runner_epsilons: tuple[float, float] | None = None,
        store: ShardedStore | None = None,
    ) -> None:
        if not envs.spaces.is_a(space := task.action_space, "Discrete"):
            problem = f"The environment's actions are {space}, but DQN needs a Discrete space."
            raise InvalidArgument(problem, "env")
        networks.refuse_converter(task, "DQN")
        if gru_size is not None and (hindsight or demonstrations is not None):
            remedy = "a recurrent DQN takes neither hindsight nor demonstrations."
            raise checks.refuse("gru_size", gru_size, remedy)
        if task.n_envs > 1 and not collector:
            raise checks.refuse(
                "n_envs",
                task.n_envs,
                "DQN plays one environment, unless on Ray. Bind RLTask.n_envs = 1.",
            )
        self._task = task
        self._n_actions, self._first_action = map(int, envs.spaces.choices_of(space))
        self._optimizer = AnnealedAdam(learning_rate, annealing_steps, _MAX_GRADIENT_NORM)
        steps_per_round = checks.integer("steps_per_round", steps_per_round)
        steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch)
        steps_per_update = checks.integer("steps_per_update", steps_per_update)
        learning_starts = checks.integer("learning_starts", learning_starts, least=0)
        self._target_period = checks.integer("target_period", target_period, most=2**31 - 1)
        self._final_epsilon = checks.fraction("final_epsilon", final_epsilon)
        self._exploration_steps = checks.integer("exploration_steps", exploration_steps)
        self._per_draw = _UPDATES_PER_DRAW if collector else 1
        drawn = checks.integer("batch_size", batch_size) * self._per_draw

        self._network = networks.Network(task.observation_space, conv_layers, hidden_sizes)
        self._recurrent: Recurrent | None = None
        if gru_size is not None:
            self._recurrent = Recurrent(
                task, self._network, gru_size, sequence_length, burn_in, n_step, eta
            )
        view = self._recurrent.sequences if self._recurrent else None
        self._experience = Experience(
            task, (drawn,), n_step, prioritized, alpha, beta, hindsight, demonstrations, store, view
        )
        key = networks.key_of(task.seed)
        if self._recurrent:
            params = self._recurrent.init(key, self._experience.example)
        else:
            params = self._network.init(key, self._experience.example, self._n_actions)
        memory = self._recurrent and jnp.asarray(self._recurrent.output)
        self.state = State(params, params, self._optimizer.init(params), jnp.int32(0), memory)
        self._update = jax.jit(self._update_steps if collector else self._update_step)
        actions = range(self._first_action, self._first_action + self._n_actions)
        self._explorer = _Greedy(
            self._network, self._recurrent, actions, self._final_epsilon, runner_epsilons
        )
        self._rounds = Rounds(
            task,
            self._explorer,
            collector,
            steps_per_epoch=steps_per_epoch,
            steps_per_round=steps_per_round if collector else 1,
            steps_per_draw=steps_per_update * self._per_draw,
            learning_starts=learning_starts,
            whole_episodes=not collector,
        )

    @property
    def params(self) -> networks.Params:
        return self.state.params

    def initial_state(self, batch_size: int) -> jax.Array | None:
        """Returns what a GRU knows where episodes begin, or None if there is no GRU."""
        return jnp.zeros((batch_size, self._recurrent.width), "f") if self._recurrent else None

    def apply(
        self,
        params: networks.Params,
        observations: Any,
        key: jax.Array | None = None,
        state: Any = None,
        rewards: Any = None,
    ) -> Any:
        """Returns a batch's best actions, or with a key those of play at `final_epsilon`.

        With a GRU it takes its last state and the rewards since, and returns (actions, state).
        """
        if not self._recurrent:
            values = self._network.apply(params, observations)
            return _choose(values, key, self._final_epsilon) + self._first_action
        state = jnp.asarray(state).at[:, -1].set(jnp.tanh(rewards))
        values, output = self._recurrent.step(params, state, observations)
        actions = _choose(values, key, self._final_epsilon) + self._first_action
        return actions, self._recurrent.state_after(output, actions, jnp.zeros_like(rewards), jnp)

    def policy(self, trajectory: Trajectory) -> tuple[Any, ...]:
        """Takes the best action. Pass this method to `task.play` to evaluate."""
        if self._recurrent:
            return self._recurrent.policy(self.state.params, trajectory)
        observations = networks.numeric(trajectory[-1:].to_np().observations)
        return self._explorer.chosen(self.state.params, observations, None, None)[0][0], None

    def train_epoch(self, epoch: int) -> tuple[list[float], dict[str, float]]:
        """Plays into `epoch` and learns. Returns the episodes' total returns, and mean metrics."""
        task = self._task
        self._optimizer.check_not_spent(task.n_interactions())
        self._experience.begin(epoch)
        generator = np.random.default_rng([task.seed, epoch])
        if self._recurrent:
            self._recurrent.output = np.asarray(self.state.memory)
        returns, history = self._rounds.run(epoch, generator, self._weights, self._learn)
        self.state = self.state._replace(
            memory=self._recurrent and jnp.asarray(self._recurrent.output)
        )
        metrics = networks.mean_metrics(("loss", "q_value"), history)
        return returns, metrics | {"epsilon": self._rounds.epsilon(self._weights().left)}

    def _weights(self) -> Weights:
        left = max(1 - self._task.n_interactions() / self._exploration_steps, 0)
        return Weights(self.state.params, left)

    def _learn(self) -> list[jax.Array]:
        """Learns from one draw and returns its metrics, or none if no window is complete yet."""
        steps, experience = self._task.n_interactions(), self._experience
        if (batch := experience.draw(self._optimizer.progress(steps))) is None:
            return []
        self.state, errors, metrics = self._update(self.state, batch, self._optimizer.rate(steps))
        experience.prioritize(
            self._recurrent.keys(batch) if self._recurrent else batch.keys, errors
        )
        return [metrics]

    def _update_steps(
        self, state: State, batch: Any, learning_rate: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        """Makes an update of each part of a large batch, whose rows are in random order."""

        def update(state: State, part: Any) -> tuple[State, Any]:
            state, *results = self._update_step(state, part, learning_rate)
            return state, results

        parts = jax.tree_util.tree_map(lambda x: x.reshape(self._per_draw, -1, *x.shape[1:]), batch)
        state, (errors, metrics) = jax.lax.scan(update, state, parts)
        return state, errors.ravel(), metrics.mean(axis=0)

    def _update_step(
        self, state: State, batch: Any, learning_rate: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        loss_of = self._recurrent.loss if self._recurrent else self._loss
        (loss, (errors, q_value)), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            state.params, state.target_params, batch
        )
        params, optimizer_state = self._optimizer.step(
            state.params, state.optimizer_state, gradients, learning_rate
        )
        updates = state.updates + 1
        target = optax.periodic_update(params, state.target_params, updates, self._target_period)
        state = State(params, target, optimizer_state, updates, state.memory)
        return state, errors, jnp.stack([loss, q_value])

    def _loss(
        self, params: networks.Params, target_params: networks.Params, batch: TransitionBatch
    ) -> tuple[Any, Any]:
        """Returns the mean squared error, with each transition's error and the mean Q-value."""

        def q_of(params: networks.Params, observations: Any, actions: jax.Array) -> jax.Array:
            values = self._network.apply(params, observations)
            return jnp.take_along_axis(values, actions[:, None], axis=1)[:, 0]

        best = self._network.apply(params, batch.next_observations).argmax(axis=-1)
        later = q_of(target_params, batch.next_observations, best)
        q = q_of(params, batch.observations, (batch.actions - self._first_action).astype(int))
        errors = batch.rewards + batch.discounts * later - q
        return jnp.mean(batch.weights * jnp.square(errors)), (errors, q.mean())
