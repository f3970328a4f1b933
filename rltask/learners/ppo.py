"""Proximal policy optimisation (Schulman, Wolski, Dhariwal, Radford and Klimov; arXiv:1707.06347).

Each rollout is an epoch of the store. Its steps are annotated with advantages A, and then shuffled
minibatches of them

    actor:   maximise min(r * A, clip(r, 1 - c, 1 + c) * A), where r = pi(a | s) / pi_old(a | s)
    critic:  minimise (V(s) - G)^2, where G is the TD(lambda) return
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gin
import jax
import jax.numpy as jnp
import numpy as np

from rltask import returns
from rltask.episodes import stacks
from rltask.episodes.trajectory import Trajectory
from rltask.learners import networks
from rltask.learners.descent import AnnealedAdam
from rltask.learners.distributions import Distribution, joint
from rltask.learners.fitting import DataCheck
from rltask.learners.remote import MakeCollector, RunnerPolicy
from rltask.replay import core_of
from rltask.samplers import Passes
from rltask.task import RLTask
from rltask.values import checks
from rltask.values.settings import fixed_arguments
from rltask.views.batches import SliceBatch, TransitionBatch

_MAX_GRADIENT_NORM = 0.5
_SLICES_PER_BATCH = 32
_METRICS = "actor_loss", "critic_loss", "entropy", "kl"
_TO_EVALUATE = ("observations", "last_observations", "rewards", "terminated", "step_discounts")
_TO_UPDATE = ("observations", "actions", "extras/log_probs", "extras/advantages", "extras/targets")


class Moments(NamedTuple):
    """Of every feature of the observations so far."""

    count_: jax.Array
    mean: jax.Array
    variance: jax.Array


class State(NamedTuple):
    """All that changes in training."""

    params: networks.Params
    optimizer_state: Any
    moments: Moments


class Actor(NamedTuple):
    """The policy, apart from the task, so that it can be sent to a runner."""

    space: Any
    distribution: Distribution
    normalize: bool

    def features(self, moments: Moments, observations: Any, axes: int) -> jax.Array:
        x = networks.features(self.space, observations, axes)
        if not self.normalize:
            return x
        return jnp.clip((x - moments.mean) / jnp.sqrt(moments.variance + 1e-8), -10, 10)

    def inputs(self, params: networks.Params, x: jax.Array) -> Any:
        outputs = networks.mlp(params["actor"], x, jnp.tanh)
        return self.distribution.inputs(outputs, params["log_stds"])

    def act(
        self,
        weights: tuple[networks.Params, Moments],
        key: jax.Array,
        observations: Any,
        is_greedy: bool = False,
    ) -> tuple[Any, jax.Array]:
        (params, moments), distribution = weights, self.distribution
        key, action_key = jax.random.split(key)
        inputs = self.inputs(params, self.features(moments, observations, 1))
        actions = (
            distribution.mode(inputs) if is_greedy else distribution.sample(action_key, inputs)
        )
        extras = {
            "log_probs": distribution.log_probs(inputs, actions),
            "entropies": distribution.entropies(inputs),
        }
        return (actions, inputs, extras), key


@gin.configurable(module="rltask", denylist=["task", "collector"])
@fixed_arguments
class PPO:
    """Learns a policy for discrete, boolean, continuous and nested actions.

    Args:
        task: Where to play and store. Its seed, gamma and number of environments are the learner's.
        hidden_sizes: Of the actor's MLP, and of the critic's.
        learning_rate: Adam's.
        rollout_length: Steps of each environment between rounds of updates.
        rollouts_per_epoch: Rollouts between saves.
        passes: How often the updates go through each rollout.
        batch_size: Steps per update.
        gae_lambda: 0 bootstraps after one step, 1 only at the end of the rollout.
        clip: How far the ratio of probabilities may move from 1 and still count.
        entropy_weight: Rewards a policy for being undecided.
        value_scale: About the size of a return. The critic's output is in these units.
        annealing_steps: Over so many steps the learning rate falls to 0.
        normalize: Whether observations are scaled by their running mean and deviation.
        collector: Makes a RayCollector of a policy. Each runner then adds its environments.
    """

    policy_arguments: ClassVar = ("hidden_sizes", "normalize")

    def __init__(
        self,
        task: RLTask,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        learning_rate: float = 1e-3,
        rollout_length: int = 128,
        rollouts_per_epoch: int = 10,
        passes: int = 4,
        batch_size: int = 256,
        gae_lambda: float = 0.95,
        clip: float = 0.2,
        entropy_weight: float = 0.01,
        value_scale: float = 30.0,
        annealing_steps: int | None = None,
        normalize: bool = True,
        collector: MakeCollector | None = None,
    ) -> None:
        networks.refuse_converter(task, "PPO")
        hidden = networks.checked_sizes(hidden_sizes)
        self._task, self._space = task, task.observation_space
        self._distribution = Distribution(task.action_space)
        self._actor = Actor(self._space, self._distribution, checks.flag("normalize", normalize))
        self._optimizer = AnnealedAdam(learning_rate, annealing_steps, _MAX_GRADIENT_NORM, 1e-5)
        self._collector = collector and collector(RunnerPolicy(self._actor.act))
        self._n_envs = task.n_envs * (self._collector.n_runners if self._collector else 1)
        self._rollout_length = checks.integer("rollout_length", rollout_length)
        core = core_of(task.store)
        needed = self._n_envs * (self._rollout_length + stacks.history(core.stack))
        if (limit := core.max_replay_steps) is not None and limit < needed:
            remedy = f"one rollout needs {needed} steps. PPO keeps no others, so leave it out."
            raise checks.refuse("max_replay_steps", limit, remedy)
        self._rollouts_per_epoch = checks.integer("rollouts_per_epoch", rollouts_per_epoch)
        self._passes = Passes(checks.integer("passes", passes))
        self._batch_size = checks.integer("batch_size", batch_size)
        self._gae_lambda = checks.fraction("gae_lambda", gae_lambda)
        self._clip = checks.positive("clip", clip)
        self._entropy_weight = checks.number("entropy_weight", entropy_weight)
        self._value_scale = checks.positive("value_scale", value_scale)

        self._check = DataCheck(task)
        n = networks.features(self._space, self._check.example.observations, 1).shape[-1]
        actor_key, critic_key = jax.random.split(networks.key_of(task.seed, 0))
        params = {
            "actor": networks.init_mlp(actor_key, [n, *hidden, self._distribution.n_outputs], 0.01),
            "log_stds": jnp.full(self._distribution.n_stds, -0.5, jnp.float32),
            "critic": networks.init_mlp(critic_key, [n, *hidden, 1], 0.1),
        }
        moments = Moments(jnp.float32(0), jnp.zeros(n), jnp.ones(n))
        self.state = State(params, self._optimizer.init(params), moments)
        self._evaluation_key = networks.key_of(task.seed, 0, 0)
        self._act = jax.jit(self._actor.act, static_argnames="is_greedy")
        self._evaluate = jax.jit(self._evaluate_step)
        self._update = jax.jit(self._update_step)

    def _values(self, params: networks.Params, x: jax.Array) -> jax.Array:
        return networks.mlp(params["critic"], x, jnp.tanh)[..., 0] * self._value_scale

    @property
    def params(self) -> tuple[networks.Params, Moments]:
        """What `apply` takes: the networks, and the moments that normalise their input."""
        return self.state.params, self.state.moments

    def apply(self, params: Any, observations: Any, key: jax.Array | None = None) -> Any:
        """Returns a batch's likeliest actions, or with a key samples."""
        own = jax.random.PRNGKey(0) if key is None else key
        (actions, _, _), _ = self._actor.act(params, own, observations, is_greedy=key is None)
        return actions

    def policy(self, trajectory: Trajectory, greedy: bool = False) -> tuple[Any, Any, Any]:
        """Samples an action, or takes the likeliest. Pass this method to `task.play` to evaluate.

        Its extras have the action's `log_probs` and the `entropies`, each nested as the action is.
        """
        observations = networks.numeric(trajectory[-1:].to_np().observations)
        arguments = self.params, self._evaluation_key, observations
        decision, self._evaluation_key = self._act(*arguments, is_greedy=bool(greedy))
        return jax.tree_util.tree_map(lambda x: np.asarray(x)[0], decision)  # type: ignore[no-any-return]

    def train_epoch(self, epoch: int) -> tuple[list[float], dict[str, float]]:
        """Plays and learns from some rollouts. Returns the episodes' returns, and mean metrics."""
        task, key = self._task, networks.key_of(self._task.seed, epoch)
        self._optimizer.check_not_spent(task.n_interactions())

        def act(observations: Any, context: Any) -> tuple[Any, ...]:
            nonlocal key
            decision, key = self._act(weights, key, networks.numeric(observations))
            return decision  # type: ignore[no-any-return]

        totals: list[float] = []
        history = []
        for _ in range(self._rollouts_per_epoch):
            rate, weights = self._optimizer.rate(task.n_interactions()), self.params
            rollout, n = max(task.store.epochs, default=0) + 1, self._rollout_length * self._n_envs
            if self._collector:
                totals += self._collector.collect(weights, n, rollout)
            else:
                totals += task.collect_steps(act, n, rollout)
            if not task.n_interactions([rollout]):  # Every environment spent it on a reset.
                continue
            moments = self._annotate(rollout)
            for batch in task.store.transitions(
                self._batch_size, fields=_TO_UPDATE, epochs=[rollout], sampler=self._passes
            ):
                self.state, metrics = self._update(self.state, networks.numeric(batch), rate)
                history.append(metrics)
            # Only now, so that the updates saw the observations as the policy had.
            self.state = self.state._replace(moments=moments)
        return totals, networks.mean_metrics(_METRICS, history)

    def _annotate(self, rollout: int) -> Moments:
        """Gives the rollout's steps their advantages. Returns the moments with theirs added."""
        store, moments = self._task.store, self.state.moments
        sampler = Passes(shuffle=False)
        for batch in store.slices(
            _SLICES_PER_BATCH,
            self._rollout_length,
            fields=_TO_EVALUATE,
            epochs=[rollout],
            sampler=sampler,
        ):
            self._check(needed := networks.numeric(batch))
            annotations, moments = self._evaluate(self.state, moments, needed)
            store.annotate(batch.keys, **annotations)
        return moments

    def _evaluate_step(
        self, state: State, moments: Moments, batch: SliceBatch
    ) -> tuple[dict[str, jax.Array], Moments]:
        values = self._values(
            state.params, self._actor.features(state.moments, batch.observations, 2)
        )
        last = self._values(
            state.params, self._actor.features(state.moments, batch.last_observations, 1)
        )
        advantages = returns.gae(
            batch.rewards,
            values,
            last,
            mask=batch.mask,
            terminated=batch.terminated,
            gamma=self._task.gamma,
            lam=self._gae_lambda,
            step_discounts=batch.step_discounts,
        )
        x, mask = networks.features(self._space, batch.observations, 2), batch.mask[..., None]
        count = moments.count_ + mask.sum()
        mean = moments.mean + jnp.sum(mask * (x - moments.mean), axis=(0, 1)) / count
        before = moments.count_ * (moments.variance + jnp.square(moments.mean - mean))
        variance = (before + jnp.sum(mask * jnp.square(x - mean), axis=(0, 1))) / count
        return {"advantages": advantages, "targets": advantages + values}, Moments(
            count, mean, variance
        )

    def _update_step(
        self, state: State, batch: TransitionBatch, learning_rate: jax.Array
    ) -> tuple[State, jax.Array]:
        x = self._actor.features(state.moments, batch.observations, 1)
        distribution = self._distribution
        mean = functools.partial(networks.masked_mean, batch.mask)
        advantages = networks.standardized(batch.extras["advantages"], batch.mask)

        def loss_of(params: networks.Params) -> tuple[jax.Array, jax.Array]:
            inputs = self._actor.inputs(params, x)
            log_ratios = joint(distribution.log_probs(inputs, batch.actions)) - joint(
                batch.extras["log_probs"]
            )
            ratios = jnp.exp(log_ratios := log_ratios * batch.mask)
            clipped = jnp.clip(ratios, 1 - self._clip, 1 + self._clip)
            actor = -mean(jnp.minimum(ratios * advantages, clipped * advantages))
            critic = mean(
                jnp.square((self._values(params, x) - batch.extras["targets"]) / self._value_scale)
            )
            entropy = mean(joint(distribution.entropies(inputs)))
            metrics = jnp.stack([actor, critic, entropy, mean(ratios - 1 - log_ratios)])
            # A pass's last batch may have few steps, which must not count for more than the others.
            return (actor + critic - self._entropy_weight * entropy) * batch.mask.mean(), metrics

        gradients, metrics = jax.grad(loss_of, has_aux=True)(state.params)
        params, optimizer_state = self._optimizer.step(
            state.params, state.optimizer_state, gradients, learning_rate
        )
        return state._replace(params=params, optimizer_state=optimizer_state), metrics
