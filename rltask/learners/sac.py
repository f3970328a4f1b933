"""Soft actor-critic (Haarnoja and others, 2018; arXiv:1812.05905).

Each round plays a few steps, and then makes its updates in one scan. With a' drawn from pi(. | s'):

    critics:      move Q_i(s, a) to rewards + discounts * (min Q_target(s', a') - T log pi(a' | s'))
    actor:        maximise min Q(s, a) - T log pi(a | s), for an a that it draws
    temperature:  T rises while the entropy is below -1 for each axis of an action, and else falls
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rltask.distributed import ShardedStore
from rltask.episodes.trajectory import Trajectory
from rltask.learners import networks
from rltask.learners.descent import AnnealedAdam
from rltask.learners.distributions import SquashedGaussian
from rltask.learners.experience import Demonstrations, Experience
from rltask.learners.exploring import Explorer, Rounds, Weights
from rltask.learners.fitting import check_whole
from rltask.learners.remote import MakeCollector
from rltask.task import RLTask
from rltask.values import checks
from rltask.values.settings import fixed_arguments
from rltask.views.batches import TransitionBatch
from rltask.views.hindsight import Hindsight

_METRICS = "actor_loss", "critic_loss", "q_value", "entropy", "temperature"


class State(NamedTuple):
    """All that changes in training."""

    params: networks.Params
    target_critics: networks.Params
    optimizer_state: Any


def _noise(generator: np.random.Generator, *shape: int) -> Any:
    return generator.standard_normal(shape, np.float32)


class _Actor(Explorer):
    def __init__(self, task: RLTask, runner_epsilons: object) -> None:
        super().__init__(0.0, runner_epsilons)
        self.distribution = SquashedGaussian(task.action_space)
        self.features = functools.partial(networks.features, task.observation_space, batch_axes=1)

    def actions(self, params: networks.Params, observations: Any, noise: Any) -> Any:
        inputs = networks.mlp(params, self.features(observations))
        return self.distribution.actions(self.distribution.draw(inputs, noise)[0])

    @functools.cached_property
    def act(self) -> Any:
        return jax.jit(self.actions)

    def chosen(self, params: Any, observations: Any, context: Any, generator: Any) -> Any:
        noise = _noise(generator, len(context.first), self.distribution.size)
        return self.act(params, observations, noise), None

    def random(self, generator: np.random.Generator, n: int) -> Any:
        return self.distribution.actions(generator.uniform(-1, 1, (n, self.distribution.size)))


@gin.configurable(module="rltask", denylist=["task", "collector", "store"])
@fixed_arguments
class SAC:
    """Learns a policy for bounded Box actions. `RLTask.max_replay_steps` sets its memory.

    Args:
        task: Where to play and store. Its seed, gamma and number of environments are the learner's.
        hidden_sizes: Of the actor's MLP, and of each of the two critics'.
        layer_norm: Whether the critics normalise each hidden layer.
        learning_rate: Adam's.
        batch_size: Transitions per update.
        n_step: The rewards in a target, before it bootstraps.
        steps_per_epoch: An epoch ends with the round in which the steps reach a multiple of this.
            With 0 it learns offline, from the steps that the task was given.
        steps_per_round: Steps between scans of updates. It is rounded up to a multiple of `n_envs`.
        updates_per_step: It may be a fraction.
        learning_starts: Steps with random actions, before the first update.
        tau: The share by which each update moves the target critics.
        initial_temperature: The entropy's weight, which is learned from there.
        annealing_steps: Over so many steps the learning rate falls to 0, and beta rises to 1.
        prioritized: Whether to draw by the size of the last error, with `alpha` and `beta`.
        hindsight: True relabels goals by the environment's `compute_reward`. Or give a Hindsight.
        demonstrations: A store, its path or a list of trajectories, to fill half of each batch.
        cloning_weight: Pulls the actor to the demonstrations' actions, or with none to all that
            are stored. It weighs the squared distance, in units of the mean |Q|.
        updates_per_epoch: Offline, in place of `updates_per_step`.
        evaluation_episodes: Offline, so many are played after each epoch, and not stored.
        collector: Makes a RayCollector of a policy, to play each round in place of the task.
        runner_epsilons: The shares of uniformly random actions that the first runner and the last
            take after `learning_starts`. Those between are spaced geometrically.
        store: Holds the steps in place of the task's own store.
    """

    policy_arguments: ClassVar = ("hidden_sizes",)

    def __init__(
        self,
        task: RLTask,
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        layer_norm: bool = False,
        learning_rate: float = 1e-3,
        batch_size: int = 256,
        n_step: int = 1,
        steps_per_epoch: int = 10_000,
        steps_per_round: int = 8,
        updates_per_step: float = 1.0,
        learning_starts: int = 1000,
        tau: float = 0.005,
        initial_temperature: float = 1.0,
        annealing_steps: int | None = None,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        hindsight: bool | Hindsight = False,
        demonstrations: Demonstrations | None = None,
        cloning_weight: float = 0.0,
        updates_per_epoch: int = 1000,
        evaluation_episodes: int = 5,
        collector: MakeCollector | None = None,
        runner_epsilons: tuple[float, float] | None = None,
        store: ShardedStore | None = None,
    ) -> None:
        networks.refuse_converter(task, "SAC")
        self._task, self._actor = task, _Actor(task, runner_epsilons)
        self._distribution, self._features = self._actor.distribution, self._actor.features
        self._layer_norm = checks.flag("layer_norm", layer_norm)
        self._optimizer = AnnealedAdam(learning_rate, annealing_steps, np.inf)
        self._steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, least=0)
        self._learning_starts = checks.integer("learning_starts", learning_starts, least=0)
        self._tau = checks.positive("tau", checks.fraction("tau", tau))
        self._cloning_weight = checks.number("cloning_weight", cloning_weight)
        if self._cloning_weight < 0:
            raise checks.refuse("cloning_weight", cloning_weight, "it must be 0 or more.")
        self._evaluations = checks.integer("evaluation_episodes", evaluation_episodes, least=0)
        self._offline_updates = checks.integer("updates_per_epoch", updates_per_epoch)
        self._round = -(-checks.integer("steps_per_round", steps_per_round) // task.n_envs)
        self._round *= task.n_envs
        updates = round(self._round * checks.positive("updates_per_step", updates_per_step), 6)
        if not self._steps_per_epoch:
            updates = np.gcd(self._offline_updates, 8)
            if collector:
                remedy = "offline, runners have nothing to play. Leave train.collector out."
                raise checks.refuse("steps_per_epoch", steps_per_epoch, remedy)
            if not task.store.n_steps:
                remedy = "there are no steps to learn from. Bind RLTask.initial_trajectories."
                raise checks.refuse("steps_per_epoch", steps_per_epoch, remedy)
            check_whole(task)
        elif updates % 1 or not updates:
            remedy = f"a round has {self._round} steps, which makes {updates:g} updates."
            remedy += " Choose a steps_per_round that makes a whole number."
            raise checks.refuse("updates_per_step", updates_per_step, remedy)
        self._shape = int(updates), checks.integer("batch_size", batch_size)
        self._experience = Experience(
            task, self._shape, n_step, prioritized, alpha, beta, hindsight, demonstrations, store
        )

        hidden, size = networks.checked_sizes(hidden_sizes), self._distribution.size
        n = self._features(self._experience.example).shape[-1]
        key, *keys = jax.random.split(networks.key_of(task.seed), 3)
        temperature = checks.positive("initial_temperature", initial_temperature)
        params = {
            "actor": networks.init_mlp(key, [n, *hidden, 2 * size], 0.01),
            "critics": [networks.init_mlp(key, [n + size, *hidden, 1], 0.1) for key in keys],
            "log_temperature": jnp.float32(np.log(temperature)),
        }
        self.state = State(params, params["critics"], self._optimizer.init(params))
        self._generator = np.random.default_rng([task.seed, 0])  # For `policy`.
        self._update = jax.jit(self._update_steps)
        self._rounds = Rounds(
            task,
            self._actor,
            collector,
            steps_per_epoch=self._steps_per_epoch,
            steps_per_round=self._round,
            steps_per_draw=self._round,
            learning_starts=self._learning_starts,
        )

    @property
    def params(self) -> networks.Params:
        return self.state.params["actor"]

    def apply(
        self, params: networks.Params, observations: Any, key: jax.Array | None = None
    ) -> Any:
        """Returns a batch's median actions, or with a key samples."""
        shape = self._features(observations).shape[0], self._distribution.size
        noise = 0 if key is None else jax.random.normal(key, shape)
        return self._actor.actions(params, observations, noise)

    def policy(self, trajectory: Trajectory, greedy: bool = False) -> tuple[Any, None]:
        """Samples an action, or takes the median. Pass this method to `task.play`."""
        observations = networks.numeric(trajectory[-1:].to_np().observations)
        noise = _noise(self._generator, 1, self._distribution.size) * (not greedy)
        return np.asarray(self._actor.act(self.params, observations, noise))[0], None

    def train_epoch(self, epoch: int) -> tuple[list[float], dict[str, float]]:
        """Plays into `epoch` and learns. Returns the episodes' total returns, and mean metrics."""
        task = self._task
        self._optimizer.check_not_spent(task.n_interactions())
        self._experience.begin(epoch)
        generator = np.random.default_rng([task.seed, epoch])
        learn = functools.partial(self._learn, generator)
        if self._steps_per_epoch:
            returns, history = self._rounds.run(epoch, generator, self._weights, learn)
        else:
            history = [m for _ in range(self._offline_updates // self._shape[0]) for m in learn()]
            greedy = functools.partial(self.policy, greedy=True)
            returns = [task.play(greedy).total_return for _ in range(self._evaluations)]
        return returns, networks.mean_metrics(_METRICS, history)

    def _weights(self) -> Weights:
        return Weights(self.params, float(self._task.n_interactions() < self._learning_starts))

    def _learn(self, generator: np.random.Generator) -> list[jax.Array]:
        """Learns from one draw and returns its metrics, or none if no window is complete yet."""
        steps, experience = self._task.n_interactions(), self._experience
        if (batches := experience.draw(self._optimizer.progress(steps))) is None:
            return []
        noise = _noise(generator, self._shape[0], 2, self._shape[1], self._distribution.size)
        rate = self._optimizer.rate(steps)
        self.state, errors, metrics = self._update(self.state, batches, noise, rate)
        experience.prioritize(batches.keys, errors)
        return [metrics]

    def _update_steps(
        self, state: State, batches: TransitionBatch, noise: jax.Array, rate: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        def update(state: State, given: Any) -> tuple[State, Any]:
            gradient = jax.grad(self._loss, has_aux=True)
            gradients, results = gradient(state.params, state.target_critics, *given)
            params, moments = self._optimizer.step(
                state.params, state.optimizer_state, gradients, rate
            )
            targets = optax.incremental_update(params["critics"], state.target_critics, self._tau)
            return State(params, targets, moments), results

        state, (errors, metrics) = jax.lax.scan(update, state, (batches, noise))
        return state, errors, metrics.mean(axis=0)

    def _q(self, critics: networks.Params, x: jax.Array, units: jax.Array) -> jax.Array:
        """Returns each critic's values: [2, B]."""

        def activation(h: jax.Array) -> jax.Array:
            return jax.nn.relu(jax.nn.standardize(h) if self._layer_norm else h)

        both = jnp.concatenate([x, units], axis=-1)
        return jnp.stack([networks.mlp(critic, both, activation)[:, 0] for critic in critics])

    def _loss(
        self, params: networks.Params, targets: networks.Params, batch: TransitionBatch, noise: Any
    ) -> tuple[jax.Array, Any]:
        """Returns the three losses' sum, each of which moves its own parameters alone."""
        fixed, distribution = jax.lax.stop_gradient(params), self._distribution
        temperature, taken = jnp.exp(fixed["log_temperature"]), distribution.units(batch.actions)
        x, next_x = self._features(batch.observations), self._features(batch.next_observations)

        units, log_probs = distribution.draw(networks.mlp(fixed["actor"], next_x), noise[0])
        later = self._q(targets, next_x, units).min(axis=0) - temperature * log_probs
        errors = batch.rewards + batch.discounts * later - self._q(params["critics"], x, taken)
        critic_loss = jnp.mean(batch.weights * jnp.square(errors))

        units, log_probs = distribution.draw(inputs := networks.mlp(params["actor"], x), noise[1])
        q = self._q(fixed["critics"], x, units).min(axis=0)
        actor_loss = jnp.mean(temperature * log_probs - q)
        if self._cloning_weight:
            distances = jnp.square(distribution.draw(inputs, 0)[0] - taken)[self._experience.shown]
            scale = jax.lax.stop_gradient(jnp.abs(q).mean())
            actor_loss += self._cloning_weight * scale * distances.mean()

        entropy = -jax.lax.stop_gradient(log_probs).mean()
        temperature_loss = params["log_temperature"] * (entropy + distribution.size)
        metrics = jnp.stack([actor_loss, critic_loss, q.mean(), entropy, temperature])
        return actor_loss + critic_loss + temperature_loss, (jnp.abs(errors).mean(axis=0), metrics)
